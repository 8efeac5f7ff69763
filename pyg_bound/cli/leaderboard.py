"""``pyg-bound submit`` and ``pyg-bound leaderboard``."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

leaderboard = typer.Typer(
    help="Check the leaderboard, or build its tables.", no_args_is_help=True, rich_markup_mode=None
)
Root = Annotated[Path, Option(help="The leaderboard's folder, which holds entries/ and weights/.")]
_ROOT = Path("leaderboards")


def _say(message: str) -> None:
    """A stranger's names reach messages, and must not steer the terminal."""
    typer.echo("".join(c if c.isprintable() else ascii(c)[1:-1] for c in message), err=True)


@contextmanager
def _errors_explained() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        for line in f"Error: {error}".split("\n"):
            _say(line)
        raise typer.Exit(2) from error


def submit(
    run: Annotated[Path, Argument(metavar="RUN_DIR", help="The --out folder of `pyg-bound bench`.")],
    root: Root = _ROOT,
    only: Annotated[list[str] | None, Option(help="Submit only this label. May be repeated.")] = None,
    replace: Annotated[bool, Option("--replace", help="Overwrite entries that differ, and their weights.")] = False,
) -> None:
    """Turn a benchmark run into leaderboard entries."""
    from pyg_bound.bench.leaderboard.submit import submit

    with _errors_explained():
        for path, outcome in submit(run, root, only or (), replace).items():
            typer.echo(f"{outcome:<10}{path}")


@leaderboard.command()
def check(
    files: Annotated[list[Path] | None, Argument(help="Entry files. [default: all]")] = None,
    root: Root = _ROOT,
    rerun: Annotated[bool, Option("--rerun", help="Attack and verify the stored weights again.")] = False,
    retrain: Annotated[
        bool, Option("--retrain", help="Also repeat the training, and mark each entry that passes as retrained.")
    ] = False,
    against: Annotated[
        Path | None, Option(help="A trusted copy of the leaderboard: run again only what differs from it.")
    ] = None,
    data_root: Annotated[
        Path | None, Option(envvar="PYG_BOUND_DATA", help="A folder of NAME/raw/. Without it, TU sets are downloaded.")
    ] = None,
    allow_code: Annotated[
        bool, Option("--allow-code", help="Import what entries name, and lift the cost limits. Only if trusted.")
    ] = False,
) -> None:
    """Validate entries. The exit status is 1 if any fails."""
    from pyg_bound.bench.leaderboard.check import check

    with _errors_explained():
        checked = check(
            root, files or (), rerun=rerun, retrain=retrain, against=against, data_root=data_root, allow_code=allow_code
        )
    for fault in checked.faults:
        _say(f"FAIL {fault}")
    if checked.faults:
        raise typer.Exit(1)
    count, depth = len(checked.entries), "retrained and rerun" if retrain else "rerun" if rerun else "validated"
    typer.echo(f"OK: {count} {'changed ' * bool(against)}{'entry' if count == 1 else 'entries'} {depth}.")


@leaderboard.command()
def build(
    root: Root = _ROOT,
    out: Annotated[Path | None, Option(help="Where tables/, site/ and schema/ go. [default: the root]")] = None,
    headline: Annotated[
        str | None, Option(help="The board of the headline figure, such as digits_eps0.02_flips1. [default: the first]")
    ] = None,
) -> None:
    """Write the Markdown and CSV tables, the headline figure and the static site."""
    from pyg_bound.bench.leaderboard.build import build

    with _errors_explained():
        for path in build(root, out, headline):
            typer.echo(path)
