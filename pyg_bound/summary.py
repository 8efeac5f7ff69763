"""A report in words."""

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pyg_bound.bounds import Bound
from pyg_bound.rounding import rounded_up

if TYPE_CHECKING:
    from pyg_bound.report import Report

_WIDTH = 100


def bound_row(name: str, bound: Bound) -> str:
    status = "proved" if bound.proved else "not a proof"
    if bound.value >= 1:
        status += f", vacuous (raw {bound.raw:.3g})"
    return f"  {name + ' bound':<22}{rounded_up(bound.value):.3f}  {status}"


def summarise(report: "Report") -> str:
    found = ", ".join(f"{name} {count}" for name, count in report.broken_by.items())
    rows = [
        ("majority-class error", report.majority_error, "always guessing the most common class"),
        ("clean error", report.clean_error, "measured"),
        (
            "attacked error",
            report.attacked_error,
            "at least this; not a proof" + (f" (broken by {found})" if found else ""),
        ),
        ("verified error", report.verified_error, "at most this; proved for these graphs"),
    ]
    lines = [f"{report.num_graphs} graphs under {report.threat}"]
    lines += [f"  {name:<22}{value:.3f}  {meaning}" for name, value, meaning in rows]
    lines += [
        bound_row(name, bound) + "  <- the certificate" * (name == report.certificate)
        for name, bound in report.bounds.items()
    ]
    for reason in dict.fromkeys(report.absent.values()):
        lines.append(f"  no {', '.join(name for name, why in report.absent.items() if why == reason)} bound: {reason}")
    for attack, reasons in report.failures.items():
        lines += [f"  {attack} failed on {count} graph(s): {reason}" for reason, count in reasons.items()]
    paragraphs = [_guarantee(report), *report.notes]
    if advice := "; ".join(_advice(report)):
        paragraphs.append(f"For a tighter bound: {advice}.")
    return "\n".join([*lines, "", *(textwrap.fill(paragraph, _WIDTH) for paragraph in paragraphs)])


def _guarantee(report: "Report") -> str:
    majority = f"the {report.majority_error:.1%} error of always guessing the majority class"
    if report.bound >= 1:
        return f"Nothing is guaranteed about unseen graphs: the bound is vacuous, and no better than {majority}."
    relation = "below" if report.bound < report.majority_error else "no better than"
    attacked = f" under {report.threat}" if report.threat.eps or report.threat.flips else ""
    return (
        f"With probability at least {100 * (1 - report.delta):.10g}%, the model is wrong{attacked} on at most "
        f"{rounded_up(report.bound):.1%} of unseen graphs from the same distribution. That is {relation} {majority}."
    )


def _advice(report: "Report") -> Iterator[str]:
    if report.certificate not in ("holdout", "self-certified"):
        yield "evaluate graphs that played no part in training or model choice, with held_out=True"
    if (gap := report.verified_error - report.attacked_error) > 0.02 and not report.notes:
        yield f'{gap:.1%} of the graphs are undecided, which effort="thorough" may settle'
    if (gap := report.verified_error - report.clean_error) > 0.05:
        yield f"the threat costs {100 * gap:.1f} points, which certified training (pyg_bound.defenses) can win back"
    if report.certificate == "holdout" and (gap := report.bound - report.verified_error) > 0.01:
        yield f"sampling costs {100 * gap:.1f} points, which four times the graphs would halve"
