"""``BoundHook``: a metric and a transform that attacks, verifies and bounds a graph classifier."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pyg_bound.assessment import Settings, assess
from pyg_bound.attacks.base import Attack, resolve_attacks
from pyg_bound.bounds import Extent, Limits
from pyg_bound.digests import graph_digests
from pyg_bound.effort import Effort
from pyg_bound.export import copy_with, feature_dtype, user_features
from pyg_bound.intake import UNLABELLED, read_graphs, refuse_graphs
from pyg_bound.lowering import Subject
from pyg_bound.lowering.follower import Follower
from pyg_bound.lowering.wrappers import unwrap
from pyg_bound.modes import own_modes
from pyg_bound.program import Block, Graphs, Program
from pyg_bound.program.parts import budgets
from pyg_bound.radius import Curve, certified_radius, curve
from pyg_bound.randomness import private_randomness
from pyg_bound.report import Report
from pyg_bound.sensitivity import Sensitivity, analyse
from pyg_bound.tally import Claim, Tally, build_report, self_certificate
from pyg_bound.threat import Threat
from pyg_bound.verification.own_proof import BringsProof

if TYPE_CHECKING:
    from pyg_bound.metric import BoundMetric


def _checked_gamma(gamma: float | None) -> float | None:
    if gamma is not None and not (isinstance(gamma, float | Real) and 0 < gamma < math.inf):
        raise ValueError(f"gamma must be positive and finite, not {gamma!r}")
    return None if gamma is None else float(gamma)


def _read(follower: Follower, data: Data) -> tuple[Subject, Graphs]:
    graphs = read_graphs(data, follower.threat, follower.device)
    subject = follower.current(graphs)
    subject.require_fit(graphs)
    return subject, graphs


class BoundHook(BaseTransform):
    """Answers how often an attacker can make ``model`` wrong, provably.

    As a metric, call :meth:`update` on each batch, then :meth:`compute`, and :meth:`reset` to start again.
    As a transform, call it on a ``Data`` or ``Batch``. The model itself is never run or changed.

    Args:
        model: A graph classifier that takes ``(x, edge_index, batch)`` or a ``Data``.
        threat: What the attacker may do.
        held_out: The graphs played no part in training or in choosing the model.
        delta: The bound may fail with this probability.
        candidates: How many (model, threat) pairs are compared on these graphs. They share ``delta``.
        gamma: The margin for the training-set bounds. By default it is chosen from the verified margins.
        attacks: ``"auto"``, or a list of names and :class:`~pyg_bound.attacks.Attack` objects.
        effort: ``"fast"``, ``"default"``, ``"thorough"`` or an :class:`~pyg_bound.Effort`.
        blackbox: Do not read the model, and prove only what its forward passes can.
        example: A graph on which to read the model now, in place of the first one seen.
        seed: Seeds the random attacks, together with each graph's content.
        limits: What is known of every graph that the model will meet.
        forward_kwargs: Further arguments for the model's forward.
    """

    def __init__(
        self,
        model: nn.Module,
        threat: Threat,
        *,
        held_out: bool = False,
        delta: float = 0.05,
        candidates: int = 1,
        gamma: float | None = None,
        attacks: str | Iterable[str | Attack] = "auto",
        effort: str | Effort = "default",
        blackbox: bool = False,
        example: Data | None = None,
        seed: int = 0,
        limits: Limits | None = None,
        forward_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(threat, Threat):
            raise TypeError(f"threat must be a pyg_bound.Threat, such as Threat(eps=0.02), not {threat!r}")
        if not isinstance(held_out, bool):
            raise TypeError(f"held_out must be True or False, not {held_out!r}")
        if not (isinstance(delta, float | Real) and 0 < delta < 1):
            raise ValueError(f"delta must lie strictly between 0 and 1, not {delta!r}")
        if not (isinstance(candidates, int | Integral) and candidates >= 1):
            raise ValueError(f"candidates must be a whole number from 1 up, not {candidates!r}")
        gamma = _checked_gamma(gamma)
        self.claim = Claim(threat, held_out, float(delta), int(candidates), gamma, limits or Limits())
        self.settings = Settings(threat, resolve_attacks(attacks), Effort.resolve(effort), gamma, int(seed))
        for attack in self.settings.attacks or ():
            if not attack.applies(threat.eps, bool(threat.flips)):
                raise ValueError(f"the attack {attack.name!r} can do nothing under the threat of {threat}")
        blackbox = blackbox or isinstance(unwrap(model), BringsProof)
        self.follower = Follower(model, threat, blackbox, forward_kwargs)
        # A model that is legal at eps = 0 may not be once features move, so varying eps needs its own reading.
        moving = replace(threat, eps=1.0)
        self._moving = self.follower if threat.eps else Follower(model, moving, blackbox, forward_kwargs)
        self._tallies: list[Tally] = []
        self._tallied: Subject | None = None
        self._keeps_keys = False
        if example is not None:
            with own_modes():
                self.read(example)

    def __getstate__(self) -> dict[str, Any]:
        # A copy starts with an empty sample, since the program behind one cannot be pickled.
        return {**vars(self), "_tallies": [], "_tallied": None}

    @property
    def model(self) -> nn.Module:
        return self.follower.model

    @property
    def threat(self) -> Threat:
        return self.claim.threat

    @property
    def blocks(self) -> list[Block]:
        """The model's blocks with their roles, shapes and norms. A black box has none."""
        with own_modes():
            program = self.follower.current().program
        return [] if program is None else list(program.blocks)

    @property
    def num_updates(self) -> int:
        """The batches since the last :meth:`reset`."""
        return len(self._tallies)

    def read(self, data: Data) -> tuple[Subject, Graphs]:
        """The model as it is now, and a checked copy of the graphs."""
        return _read(self.follower, data)

    @torch.compiler.disable
    def update(self, data: Data) -> None:
        """Adds a labelled graph or batch to the sample. After an error the sample is as it was."""
        with own_modes():
            subject, graphs = self.read(data)
            self._require_unchanged(subject)
            refuse_graphs(graphs.y == UNLABELLED, "has no label y, which the metric needs")
            self.claim.limits.require(graphs)
            allowed = budgets(graphs, self.threat)
            found = assess(subject, graphs, allowed, self.settings, feature_dtype(data))
            margins = torch.stack([found.clean, found.attacked, found.certified], 1).cpu()
            extent = Extent.of(graphs, allowed, subject.program)
            keys = graph_digests(graphs) if self._keeps_keys or self_certificate(self.model) else []
        self._tallied = subject
        self._tallies.append(Tally(graphs.y.cpu(), margins, found.finder, found.failures, extent, keys))

    @torch.compiler.disable
    def compute(self) -> Report:
        """The report on every graph since the last :meth:`reset`."""
        tallies, program = self.sample()
        with own_modes():
            return build_report(Tally.merged(tallies), self.model, program, self.claim)

    def sample(self) -> tuple[list[Tally], Program | None]:
        """Each batch's results since the last :meth:`reset`, and the program that they hold for."""
        if not self._tallies or self._tallied is None:
            raise RuntimeError("compute() was called before update(): there are no graphs to report on")
        with own_modes():
            self._require_unchanged(self.follower.current())
        return list(self._tallies), self._tallied.program

    def reset(self) -> None:
        """Empties the sample. The model may be trained further before the next :meth:`update`."""
        self._tallies, self._tallied = [], None

    def _require_unchanged(self, subject: Subject) -> None:
        if self._tallies and self._tallied is not None and not self.follower.is_same(subject, self._tallied):
            raise RuntimeError(
                "the model's weights or settings changed in the middle of an accumulation, so its results "
                "would mix two models; call reset() after training"
            )

    @torch.compiler.disable
    def forward(self, data: Data) -> Data:
        """A copy with each graph's three margins, and its worst version in ``adv_x`` and ``adv_edge_index``."""
        with own_modes():
            subject, graphs = self.read(data)
            found = assess(subject, graphs, budgets(graphs, self.threat), self.settings, feature_dtype(data))
            margins = {
                "clean_margin": found.clean,
                "attacked_margin": found.attacked,
                "certified_margin": found.certified,
            }
            return copy_with(data, found.worst, user_features(found.worst, data, "adv_x"), "adv_edge_index", margins)

    def sensitivity(self, graph: Data, gamma: float | None = None) -> Sensitivity:
        """The paper's Lemmas 1 to 3 on one graph: block Jacobians, their envelope, and the posterior at ``gamma``."""
        gamma = _checked_gamma(gamma) or self.claim.gamma
        with own_modes():
            return analyse(*self.read(graph), self.threat, self.claim.limits, gamma, self.settings.seed)

    def certified_radius(self, data: Data, *, rtol: float = 0.01, max_eps: float = 1000.0) -> Tensor:
        """Each graph's largest eps proved, up to ``max_eps``, at this hook's flips and effort; 0 if there is none.

        The proof succeeded at exactly that eps, and failed at ``1 + rtol`` times it.
        """
        with own_modes():
            return certified_radius(*_read(self._moving, data), self.settings, rtol, max_eps).to(data.x.device)

    def curve(self, data: Data | Iterable[Data], eps: Iterable[float] | None = None) -> Curve:
        """Attacked and verified error of a batch or loader at each ``eps``, by default on a grid that suits it."""
        batches = [data] if isinstance(data, Data) else data
        # Starting a DataLoader draws from the global generator.
        with own_modes(), private_randomness():
            return curve(((*_read(self._moving, each), feature_dtype(each)) for each in batches), self.settings, eps)

    def as_metric(
        self, value: str | None = None, *, num_graphs: int | None = None, process_group: Any = None
    ) -> "BoundMetric":
        """A torchmetrics ``Metric`` with a sample of its own, merged over the ranks of ``process_group``.

        Args:
            value: The one field of the report that ``compute()`` returns, as ``self.log`` needs. By default, a dict.
            num_graphs: The size of the dataset, which tells a sampler's padding from true duplicates for certain.
        """
        from pyg_bound.metric import BoundMetric

        own = copy.copy(self)
        own._keeps_keys = True
        return BoundMetric(own, value, num_graphs, process_group)

    def __repr__(self) -> str:
        settings = self.settings
        attacks = "auto" if settings.attacks is None else [attack.name for attack in settings.attacks]
        options = f"attacks={attacks}, {settings.effort}"
        options += f", gamma={settings.gamma}, seed={settings.seed}, blackbox={self.follower.blackbox}"
        return f"BoundHook(weights={self.follower.fingerprint()}, {self.threat!r}, {options})"
