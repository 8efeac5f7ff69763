"""What a benchmark run stores, as plain JSON."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, StrictInt, model_validator

from pyg_bound.effort import Effort
from pyg_bound.threat import Threat

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[StrictInt, Field(ge=0)]
Positive = Annotated[StrictInt, Field(ge=1)]
Seed = Annotated[StrictInt, Field(ge=0, lt=2**63)]
Delta = Annotated[float, Field(gt=0, lt=1)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Name = Annotated[str, Field(min_length=1, max_length=200)]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ThreatRecord(Record):
    eps: Annotated[float, Field(strict=True)] = 0.0
    flips: StrictInt | str = 0

    @model_validator(mode="after")
    def _valid(self) -> Self:
        self.resolve()
        return self

    def resolve(self) -> Threat:
        return Threat(self.eps, self.flips)


class EffortRecord(Record):
    cone_rows: Count
    slope_steps: Count
    candidates: Count

    def resolve(self) -> Effort:
        return Effort(self.cone_rows, self.slope_steps, self.candidates)


class Matrix(Record):
    """Attacks that each run alone on the first ``graphs`` test graphs, which the split has shuffled."""

    attacks: list[Name] = []
    graphs: Positive = 50


class Cell(Record):
    """Everything that determines one result.

    Attributes:
        fingerprint: Of the whole dataset, before the split.
        part: ``validation`` holds out a fifth of the training graphs and never reads the test graphs.
            It is for choosing settings, and has no place on a leaderboard.
        settings: The defense's fields, its defaults included.
        model: None for the defense's own architecture.
        seed: Seeds training only.
        matrix: The same for every seed, though only a suite's first seed measures it.
    """

    dataset: Name
    fingerprint: Sha256
    split_seed: Seed = 0
    part: Literal["test", "validation"] = "test"
    threat: ThreatRecord
    label: Name
    defense: Name
    settings: dict[str, JsonValue] = {}
    model: Name | None = None
    seed: Seed = 0
    attacks: Literal["auto"] | list[Name] = "auto"
    effort: Literal["fast", "default", "thorough"] | EffortRecord = "default"
    delta: Delta = 0.05
    matrix: Matrix = Matrix()


class BoundRecord(Record):
    """One bound at ``candidates=1``. A number that is not finite is None.

    Attributes:
        terms: Always ``delta``, and the ``num_graphs`` and ``verified_error`` of the graphs that it was computed on.
            ``holdout`` adds ``not_verified`` and ``sampling_slack``; ``spectral`` adds ``tail`` and, if a margin
            was verified, ``margin_error`` and ``nats``; ``self-certified`` adds ``log_ratio`` and ``choices``.
    """

    value: Share
    raw: float | None
    log10_raw: float | None
    proved: bool
    terms: dict[str, float | str | None] = {}


class MatrixRecord(Record):
    """One attack alone on the subsample. ``failures`` counts, by reason, the graphs on which it could not run."""

    num_graphs: Positive
    clean_error: Share
    attacked_error: Share
    failures: dict[str, int] = {}


class Measurements(Record):
    """What evaluating a cell finds, which repeats exactly. The numbers are None only in a failed result.

    Attributes:
        bounds: ``holdout`` is on the test graphs, and every other on the training graphs.
        failures: For each of the cell's attacks that could not run everywhere, the graphs for each reason.
    """

    num_graphs: Positive | None = None
    majority_error: Share | None = None
    clean_error: Share | None = None
    attacked_error: Share | None = None
    verified_error: Share | None = None
    not_verified: Count | None = None
    bounds: dict[str, BoundRecord] = {}
    failures: dict[str, dict[str, int]] = {}
    attack_matrix: dict[str, MatrixRecord] = {}


class Weights(Record):
    """``file`` is relative to the run's folder."""

    file: Annotated[str, Field(pattern=r"^weights/[0-9a-f]{64}\.safetensors$")]
    sha256: Sha256


class Result(Measurements):
    """A cell and its outcome. Cells that share a training each repeat its ``train_seconds``."""

    format_version: Literal[1] = 1
    cell: Cell
    status: Literal["ok", "failed"]
    error: str | None = None
    train_seconds: float = 0.0
    evaluate_seconds: float = 0.0
    versions: dict[str, str] = {}
    weights: Weights | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        missing = [name for name in (*Measurements.model_fields, "weights") if getattr(self, name) is None]
        if self.status == "ok" and missing:
            raise ValueError(f"a result with status 'ok' needs {', '.join(missing)}")
        return self
