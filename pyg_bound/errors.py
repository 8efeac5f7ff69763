"""The errors that users can catch."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple

BLACKBOX_ADVICE = "pass blackbox=True, or add a rule with pyg_bound.register_rule"


class Fault(NamedTuple):
    """One reason why a model is refused."""

    path: str
    cause: str
    advice: str = BLACKBOX_ADVICE


class UnsupportedModelError(ValueError):
    """The model cannot be read soundly. ``faults`` holds every cause with its module's path."""

    def __init__(self, faults: Iterable[Fault] | str) -> None:
        # A DataLoader rebuilds a worker's error from its text.
        self.faults = [] if isinstance(faults, str) else list(dict.fromkeys(faults))
        lines = [f"  - {fault.path}: {fault.cause}. To go on: {fault.advice}." for fault in self.faults]
        super().__init__("\n".join(["This model cannot be certified:", *lines]) if lines else faults)


class InvalidGraphError(ValueError):
    """A graph is malformed, or does not fit the model or the threat."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> ValueError:
    """The error for a misspelt name, with its nearest match."""
    by_lower = {choice.lower(): choice for choice in sorted(known)}
    nearest = get_close_matches(str(name).lower(), by_lower, n=1)
    hint = f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
    return ValueError(f"Unknown {kind} {name!r}.{hint} Known: {', '.join(by_lower.values())}.")
