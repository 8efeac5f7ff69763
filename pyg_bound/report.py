"""What ``BoundHook.compute`` returns."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from pyg_bound.bounds import Bound, margin_error
from pyg_bound.rounding import rounded_up
from pyg_bound.summary import summarise
from pyg_bound.threat import Threat

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Report:
    """``clean_error ≤ attacked_error ≤`` the sample's robust error ``≤ verified_error``.

    Attributes:
        label, clean_margin, attacked_margin, certified_margin, attack: One entry per graph, in the order seen.
        bounds: The bounds that apply, by name.
        absent: Why each other bound does not.
        certificate: The name of the bound that ``bound`` repeats, or None if there is no certificate.
        failures: For each attack that could not run everywhere, how many graphs each reason accounts for.
        notes: What limited the proofs.
    """

    threat: Threat
    delta: float
    candidates: int
    label: Tensor
    clean_margin: Tensor
    attacked_margin: Tensor
    certified_margin: Tensor
    attack: list[str]
    bounds: dict[str, Bound]
    absent: dict[str, str]
    certificate: str | None
    failures: dict[str, dict[str, int]]
    notes: tuple[str, ...] = ()

    @property
    def num_graphs(self) -> int:
        return len(self.label)

    @property
    def majority_error(self) -> float:
        """The error of always guessing the sample's most common class."""
        return (self.num_graphs - int(self.label.bincount().max())) / self.num_graphs

    @property
    def clean_error(self) -> float:
        return margin_error(self.clean_margin)

    @property
    def attacked_error(self) -> float:
        return margin_error(self.attacked_margin)

    @property
    def verified_error(self) -> float:
        return margin_error(self.certified_margin)

    @property
    def bound(self) -> float:
        """With probability ``1 − delta``, a fresh graph is robustly wrong at most this often."""
        return 1.0 if self.certificate is None else self.bounds[self.certificate].value

    @property
    def broken_by(self) -> dict[str, int]:
        """How many correctly classified graphs each attack made wrong."""
        broken = ((self.clean_margin > 0) & ~(self.attacked_margin > 0)).tolist()
        return dict(Counter(name for name, hit in zip(self.attack, broken, strict=True) if hit).most_common())

    def to_dict(self) -> dict[str, Any]:
        """The summary as plain values that strict JSON can hold: a number that is not finite is None."""
        names = ["num_graphs", "majority_error", "clean_error", "attacked_error", "verified_error", "bound"]
        names += ["certificate", "delta", "candidates", "absent", "broken_by", "failures"]
        summary = {
            "format_version": FORMAT_VERSION,
            "threat": asdict(self.threat),
            **{n: getattr(self, n) for n in names},
        }
        return _finite({**summary, "bounds": {name: asdict(bound) for name, bound in self.bounds.items()}})

    def to_frame(self) -> "pd.DataFrame":
        """A row per graph. ``status`` is ``wrong``, ``broken``, ``undecided`` or ``verified``."""
        import pandas as pd

        columns = ("label", "clean_margin", "attacked_margin", "certified_margin")
        frame = pd.DataFrame({name: getattr(self, name).numpy().copy() for name in columns})
        passed = (frame[list(columns[1:])] > 0).sum(axis=1)
        return frame.assign(
            attack=self.attack, status=passed.map(dict(enumerate(["wrong", "broken", "undecided", "verified"])))
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Bars for the three errors and the certificate, against the majority-class error."""
        import matplotlib.pyplot as plt

        ax = ax or plt.subplots(figsize=(6.4, 2.8), layout="constrained")[1]
        values = {"clean": self.clean_error, "attacked": self.attacked_error, "verified": self.verified_error}
        values[f"bound ({self.certificate or 'none'})"] = rounded_up(self.bound)
        bars = ax.barh(list(values), list(values.values()), color=["0.6", "tab:red", "tab:blue", "navy"])
        ax.bar_label(bars, fmt="%.3f", padding=3)
        ax.axvline(self.majority_error, color="black", linestyle="--", linewidth=1, label="majority class")
        ax.set(xlim=(0, 1.1), xlabel="error", title=f"{self.num_graphs} graphs, {self.threat}")
        ax.invert_yaxis()
        ax.legend(loc="upper right")
        return ax

    def __str__(self) -> str:
        return summarise(self)

    __repr__ = __str__


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
