"""Writes the tables, the headline figure and the site. The same entries always give the same bytes."""

from pathlib import Path

import jinja2

from pyg_bound.bench.leaderboard import text
from pyg_bound.bench.leaderboard.check import valid_entries
from pyg_bound.bench.leaderboard.entry import schema
from pyg_bound.bench.leaderboard.folder import Folder
from pyg_bound.bench.leaderboard.ranking import rank_boards
from pyg_bound.bench.leaderboard.tables import attacks_csv, boards_csv
from pyg_bound.bench.runs import write_atomically
from pyg_bound.errors import unknown_name

_TEMPLATES = ("tables/boards.md", "tables/headline.md", "tables/headline.svg", "site/index.html")


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pyg_bound.bench.leaderboard"),
        autoescape=jinja2.select_autoescape(["html", "svg"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"md": text.markdown, "percent": text.percent}
    environment.filters |= {"mean": text.mean_text, "spread": text.spread_text}
    environment.globals |= {"ERRORS": text.ERRORS, "TIGHTNESS": text.TIGHTNESS, "ABSENT": text.ABSENT}
    return environment


def build(root: Path, out: Path | None = None, headline: str | None = None) -> list[Path]:
    """Writes under ``out``, by default ``root``. ``headline`` names a board, by default the first."""
    boards = rank_boards(valid_entries(root), Folder(root).is_retrained)
    named = {board.key.slug: board for board in boards}
    if headline is not None and headline not in named:
        raise unknown_name("board", headline, named)
    environment, context = _environment(), {"boards": boards, "headline": named[headline] if headline else boards[0]}
    files = {name: environment.get_template(Path(name).name).render(context) for name in _TEMPLATES}
    files |= {"tables/boards.csv": boards_csv(boards), "tables/attacks.csv": attacks_csv(boards)}
    files["schema/entry-v1.schema.json"] = schema()
    for name, content in files.items():
        write_atomically((out or root) / name, content.encode())
    return [(out or root) / name for name in files]
