"""A fitted attacker: readable, and stored as JSON."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from pyg_bound.attacks.learned.features import CONTEXT, FEATURES, Context, Feature
from pyg_bound.attacks.learned.mixture import Mixture
from pyg_bound.attacks.learned.recording import Recording
from pyg_bound.modes import own_modes

if TYPE_CHECKING:
    import pandas as pd

MAX_EXPERTS = 16
MAX_BYTES = 100_000
#: Within these limits no score overflows.
Number = Annotated[float, Field(ge=-1e9, le=1e9)]
Scale = Annotated[float, Field(ge=1e-9, le=1e9)]
_STORED = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Expert(BaseModel):
    """One strategy. A weight that is left out is 0.

    Attributes:
        weights: θ, the change in a flip's log-odds for one standard deviation of each feature.
        gate: Its row of Φ, which says in which states it is used.
        share: Of the recorded flips that it explains.
    """

    model_config = _STORED
    weights: dict[Feature, Number] = {}
    gate: dict[Context, Number] = {}
    share: Annotated[float, Field(ge=0, le=1)] | None = None


class Policy(BaseModel):
    """A mixture of experts over flips. Print it to see their strategies. ``Policy()`` flips pairs uniformly.

    Attributes:
        centre, scale: Standardise the features and the gate's inputs. They are 0 and 1 where left out.
        held_out: For each number of experts tried, the log-likelihood of a held-out flip.
    """

    model_config = _STORED
    format_version: Literal[1] = 1
    experts: Annotated[tuple[Expert, ...], Field(min_length=1, max_length=MAX_EXPERTS)] = (Expert(),)
    centre: dict[Feature | Context, Number] = {}
    scale: dict[Feature | Context, Scale] = {}
    held_out: dict[int, float] = {}

    @staticmethod
    def of(mixture: Mixture, shares: Tensor, held_out: dict[int, float]) -> "Policy":
        """With the most used expert first."""

        def named(names: Sequence[str], values: Tensor) -> dict[Any, float]:
            return dict(zip(names, values.tolist(), strict=True))

        experts = tuple(
            Expert(
                weights=named(FEATURES, mixture.theta[k]), gate=named(CONTEXT, mixture.phi[k]), share=shares[k].item()
            )
            for k in shares.argsort(descending=True, stable=True)
        )
        centre, scale = (named(FEATURES + CONTEXT, values) for values in (mixture.centre, mixture.scale))
        return Policy(experts=experts, centre=centre, scale=scale, held_out=held_out)

    def mixture(self, device: torch.device) -> Mixture:
        def rows(tables: Sequence[Mapping[Any, float]], names: Sequence[str], default: float) -> Tensor:
            values = [[table.get(name, default) for name in names] for table in tables]
            return torch.tensor(values, dtype=torch.float64, device=device)

        return Mixture(
            rows([expert.weights for expert in self.experts], FEATURES, 0),
            rows([expert.gate for expert in self.experts], CONTEXT, 0),
            rows([self.centre], FEATURES + CONTEXT, 0)[0],
            rows([self.scale], FEATURES + CONTEXT, 1)[0],
        )

    @property
    def needs_gradient(self) -> bool:
        return any(expert.weights.get("gradient") for expert in self.experts)

    @own_modes()
    def _log_joint(self, recording: Recording) -> tuple[list[str], Tensor]:
        if not recording:
            raise ValueError("the recording holds no flips")
        sources, joint = [], []
        for source, table in recording.tables(self.needs_gradient):
            sources += [source] * len(table)
            joint.append(self.mixture(table.context.device).log_joint(table).cpu())
        return sources, torch.cat(joint)

    def log_likelihood(self, recording: Recording) -> Tensor:
        """``log p(a|s)`` of each recorded flip, normalised over all pairs."""
        return self._log_joint(recording)[1].logsumexp(1)

    def responsibilities(self, recording: Recording) -> "pd.DataFrame":
        """The share of each recorded attack's flips that each expert explains."""
        import pandas as pd

        sources, joint = self._log_joint(recording)
        frame = pd.DataFrame(joint.softmax(1).numpy(), pd.Index(sources, name="attack")).rename_axis(columns="expert")
        return frame.groupby("attack").mean()

    def to_frame(self) -> "pd.DataFrame":
        """A row for each expert: its share, its weights, and its gate."""
        import pandas as pd

        mixture = self.mixture(torch.device("cpu"))
        columns = [*FEATURES, *(f"gate:{name}" for name in CONTEXT)]
        frame = pd.DataFrame(torch.cat([mixture.theta, mixture.phi], 1).numpy(), columns=columns)
        frame.insert(0, "share", pd.Series([expert.share for expert in self.experts], dtype=float))
        return frame.rename_axis("expert")

    def __str__(self) -> str:
        return self.to_frame()[["share", *FEATURES]].reset_index().to_string(index=False, float_format="{:.2f}".format)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.model_dump_json(indent=1) + "\n")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Policy":
        if not Path(path).is_file() or Path(path).stat().st_size > MAX_BYTES:
            raise ValueError(f"the policy {path} is missing, or is not a file of at most {MAX_BYTES:,} bytes")
        return Policy.parse(Path(path).read_bytes(), str(path))

    @staticmethod
    def parse(content: str | bytes, name: str) -> "Policy":
        try:
            policy = Policy.model_validate_json(content)
        except ValidationError as error:
            fault = min(error.errors(), key=lambda fault: fault["loc"] != ("format_version",))
            place = ".".join(map(str, fault["loc"])) or "the file"
            raise ValueError(
                f"{name} is damaged, or a policy from a later pyg_bound ({place}: {fault['msg']})"
            ) from None
        if not {"format_version", "experts"} <= policy.model_fields_set:
            raise ValueError(f"{name} is not a policy: it needs a format_version and experts")
        return policy
