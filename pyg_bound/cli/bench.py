"""``pyg-bound bench``."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def bench(
    suite: Annotated[str, Argument(help="quick, standard, or a TOML file.")],
    out: Annotated[Path, Option(help="The folder for results and weights. Cells that it holds are not run again.")],
    workers: Annotated[int | None, Option(min=1, help="Local processes. [default: one for each core]")] = None,
    data_root: Annotated[
        Path | None, Option(envvar="PYG_BOUND_DATA", help="A folder of NAME/raw/. Without it, TU sets are downloaded.")
    ] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run the cells on this Dask cluster.")] = None,
) -> None:
    """Train, attack, verify and bound every defense of a suite. Exits with 1 if a cell failed."""
    try:
        from pyg_bound.bench.suite import read_suite

        # A typing mistake is reported before torch loads.
        checked = read_suite(suite)
        from pyg_bound.bench.frame import summary
        from pyg_bound.bench.runner import run

        frame = run(checked, out, workers=workers, data_root=data_root, scheduler=scheduler)
    except (ValueError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from error
    except KeyboardInterrupt:
        typer.echo("Interrupted. Finished cells are kept, and the same command goes on from them.", err=True)
        raise typer.Exit(130) from None
    typer.echo(summary(frame))
    failed = frame[frame["status"] == "failed"]
    for row in failed.itertuples():
        typer.echo(f"Failed: {row.label} on {row.dataset}, {row.threat}, seed {row.seed}: {row.error}", err=True)
    if len(failed):
        typer.echo(f"{len(failed)} of {len(frame)} cells failed. The same command tries them again.", err=True)
        raise typer.Exit(1)
