"""How figures and submitted names are written."""

import re
from typing import NamedTuple

from pyg_bound.bench.leaderboard.ranking import Figure
from pyg_bound.rounding import rounded_up


class Column(NamedTuple):
    key: str
    title: str
    ranked: bool = False


ERRORS = (
    Column("clean", "Clean"),
    Column("attacked", "Attacked", ranked=True),
    Column("verified", "Verified"),
    Column("certificate", "Certificate", ranked=True),
    Column("tightness", "Tightness", ranked=True),
)
TIGHTNESS = (
    Column("verifier_gap", "Verifier's gap"),
    Column("sampling_slack", "Sampling slack"),
    Column("spectral", "Spectral bound"),
    Column("self-certified", "Self-certified bound"),
    Column("log10_spectral_gap", "Spectral gap, log₁₀"),
    Column("log10_paper_gap", "Paper gap, log₁₀"),
    Column("log10_isotropic_gap", "Isotropic gap, log₁₀"),
)
_CERTIFICATES = ("certificate", "spectral", "self-certified")
ABSENT = "–"


def percent(share: float) -> str:
    return f"{100 * share:.1f}"


def mean_text(figure: Figure | None, key: str) -> str:
    if figure is None:
        return ABSENT
    if key.startswith("log10"):
        return f"{figure.mean:.2f}"
    return percent(rounded_up(figure.mean) if key in _CERTIFICATES else figure.mean)


def spread_text(figure: Figure | None, key: str) -> str:
    if figure is None:
        return ""
    return f"± {figure.spread:.2f}" if key.startswith("log10") else f"± {percent(figure.spread)}"


def markdown(name: object) -> str:
    """Character references in place of anything that could start markup, end a table cell or become a link."""
    return re.sub(r"[^\w ,.=%+-]|_|(?<=www)\.", lambda match: f"&#{ord(match[0])};", str(name), flags=re.IGNORECASE)


def csv_text(name: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, and in some locales starts a cell at a semicolon."""
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])", r"\1'", name)
