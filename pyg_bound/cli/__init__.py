"""The ``pyg-bound`` command. It imports torch only once there is work to do."""

import json
from pathlib import Path
from typing import Annotated

import typer

from pyg_bound.cli.bench import bench
from pyg_bound.cli.leaderboard import leaderboard, submit
from pyg_bound.threat import Threat

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
Option = typer.Option


@app.callback()
def main() -> None:
    """How often can an attacker make a graph classifier wrong, provably?"""


@app.command()
def certify(
    dataset: Annotated[str, Option(help="digits, or the name of a TU dataset.")] = "digits",
    data_root: Annotated[
        Path | None, Option(envvar="PYG_BOUND_DATA", help="A folder of NAME/raw/. Without it, TU sets are downloaded.")
    ] = None,
    model: Annotated[
        str | None, Option(help="gcn, gin, sage, gat, mpgnn, paper-gcn or module:factory. [default: the defense's own]")
    ] = None,
    weights: Annotated[Path | None, Option(help="A safetensors file or torch state dict. Skips training.")] = None,
    held_out: Annotated[
        bool, Option("--held-out", help="State that the test graphs played no part in making --weights.")
    ] = False,
    defense: Annotated[str, Option(help="How to train: certified, none, voting and others.")] = "certified",
    eps: Annotated[float, Option(help="How far each node's features may move, in the l2 norm.")] = 0.02,
    flips: Annotated[str, Option(help="Edge flips: a count, a share such as 5%, or any.")] = "0",
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="Seeds training.")] = 0,
    split_seed: Annotated[int, Option(min=0, max=2**63 - 1, help="Seeds the random 80/20 split.")] = 0,
    epochs: Annotated[int | None, Option(min=1, help="[default: the defense's own]")] = None,
    effort: Annotated[str, Option(help="The verifier's effort: fast, default or thorough.")] = "default",
    delta: Annotated[float, Option(help="The probability with which the bound may fail.")] = 0.05,
    candidates: Annotated[int, Option(help="How many models and threats are compared on these test graphs.")] = 1,
    blackbox: Annotated[bool, Option("--blackbox", help="Use the model's forward passes alone.")] = False,
    save: Annotated[Path | None, Option(help="Write the weights to this new safetensors file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the test graphs' report as JSON.")] = False,
) -> None:
    """Train or load a model, then attack it, verify it and bound its robust error."""
    try:
        threat = Threat(eps, int(flips) if flips.isdecimal() else flips)
        from pyg_bound.cli.certify import Job

        settings = {"effort": effort, "delta": delta, "candidates": candidates, "blackbox": blackbox}
        job = Job(dataset, data_root, split_seed, threat, defense, epochs, settings, save)
        classifier = job.train(model, seed) if weights is None else job.load(model, weights)
        report = job.test_report(classifier, held_out=held_out or weights is None)
        if as_json:
            typer.echo(json.dumps(report.to_dict(), indent=2))
        elif weights is None:
            typer.echo(f"{report}\n\n{job.training_summary(classifier, chosen_by_defense=model is None)}")
        else:
            hint = "" if held_out else "\nIf these test graphs played no part in making the weights, pass --held-out."
            typer.echo(f"{report}{hint}")
    except (ValueError, OSError, FloatingPointError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from error


app.command()(bench)
app.command()(submit)
app.add_typer(leaderboard, name="leaderboard")
