"""The one interface of all attacks, and their registry."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from pyg_bound.errors import unknown_name
from pyg_bound.lowering import Subject
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.program import margins
from pyg_bound.program.segments import take


@dataclass(frozen=True)
class Task:
    """Graphs to attack, all with the same budget.

    Attributes:
        clean: The graphs as given. ``clean.y`` is the class to move away from.
        worst: The worst version of each so far. A feature attack keeps its edges and a structure attack
            keeps its features, so attacks that run in turn add up.
        budget: The most flips in each graph, counted from ``clean``.
        seeds: One integer per graph, from the run's seed and the graph's content.
    """

    subject: Subject
    clean: Graphs
    worst: Graphs
    eps: float
    budget: int
    seeds: Tensor
    failures: list[tuple[int, str]] = field(default_factory=list)

    def margins(self, graphs: Graphs) -> Tensor:
        return margins(self.subject.logits(graphs), graphs.y)

    def fail(self, graph: int, reason: str) -> None:
        """Notes that the attack could not run on a graph, which the report then says."""
        self.failures.append((graph, reason))

    def fail_where(self, mask: Tensor, reason: str) -> None:
        self.failures.extend((graph, reason) for graph in mask.nonzero()[:, 0].tolist())

    def starting_from(self, worst: Graphs) -> "Task":
        return replace(self, worst=worst)

    def select(self, index: Tensor) -> "Task":
        clean = self.clean.select(index)
        same_edges = self.worst.edge_index is self.clean.edge_index
        x = None if self.worst.x is None else take(self.worst.x, self.clean.nodes_of(index))
        worst = clean.with_x(x) if same_edges else self.worst.select(index)
        return replace(self, clean=clean, worst=worst, seeds=take(self.seeds, index), failures=[])


class Attack(ABC):
    """Proposes a perturbed version of each graph. The caller checks it against the threat and rescores it."""

    name: str
    moves_features: ClassVar[bool] = False
    flips_edges: ClassVar[bool] = False

    def applies(self, eps: float, flips: bool) -> bool:
        return bool((self.moves_features and eps) or (self.flips_edges and flips))

    @abstractmethod
    def perturb(self, task: Task) -> Graphs:
        """The task's graphs, in order and with the same nodes. It is called with gradients off."""


ATTACKS: dict[str, Callable[[], Attack]] = {}
A = TypeVar("A", bound=type[Attack])


def register_attack(attack: A) -> A:
    """Makes an attack class, with its default settings, available under its ``name``."""
    ATTACKS[attack.name] = attack
    return attack


def resolve_attacks(attacks: "str | Attack | Iterable[str | Attack]") -> list[Attack] | None:
    """The attacks asked for, or None for ``"auto"``."""
    if isinstance(attacks, str) and attacks == "auto":
        return None
    chosen = [attacks] if isinstance(attacks, str | Attack) else list(attacks)
    for attack in chosen:
        if not isinstance(attack, str | Attack):
            raise TypeError(f"an attack is a name or a pyg_bound.attacks.Attack, not {attack!r}")
        if isinstance(attack, str) and attack not in ATTACKS:
            if ":" in attack and (kind := attack.partition(":")[0]) in ATTACKS:
                raise ValueError(f"only a suite can name {attack!r}; here, pass an object of {ATTACKS[kind].__name__}")
            raise unknown_name("attack", attack, ATTACKS)
    return [ATTACKS[attack]() if isinstance(attack, str) else attack for attack in chosen]


def project(delta: Tensor, eps: Tensor | float) -> Tensor:
    """Each row's nearest point in the ℓ2 ball."""
    length = torch.linalg.vector_norm(delta, dim=1, keepdim=True)
    return delta * (eps / length.clamp(min=torch.finfo(delta.dtype).tiny)).clamp(max=1)


def worse_of(task: Task, current: Graphs, current_margin: Tensor, found: Graphs) -> tuple[Graphs, Tensor]:
    """For each graph the version with the lower margin."""
    margin = task.margins(found)
    lower = (margin.float() < current_margin.float()).nonzero()[:, 0]
    return current.replaced(lower, found.select(lower)), current_margin.index_copy(0, lower, margin[lower])
