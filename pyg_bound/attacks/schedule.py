"""What ``attacks="auto"`` runs, cheap before dear."""

from dataclasses import dataclass

from pyg_bound.attacks.base import Attack, Task
from pyg_bound.attacks.deeprobust import FGA, ImageFGSM, ImagePGD
from pyg_bound.attacks.features import FGSM, PGD, SPSA
from pyg_bound.attacks.rewiring import Rewire
from pyg_bound.attacks.structure import Beam, Greedy, Joint


@dataclass(frozen=True)
class Schedule:
    """Attacks by the point at which they run. A graph that is broken gets no more of them.

    Attributes:
        opening: On every graph.
        unproved: On the graphs that one pass of the verifier does not prove.
        undecided: On the graphs that its full effort does not prove.
        use_suspects: Also try the flips that the verifier's search found least safe.
    """

    opening: tuple[Attack, ...] = ()
    unproved: tuple[Attack, ...] = ()
    undecided: tuple[Attack, ...] = ()
    use_suspects: bool = False


def automatic(task: Task, any_adjacency: bool) -> Schedule:
    structure: Attack = Rewire() if any_adjacency else Greedy()
    unproved: list[Attack] = [PGD()]
    undecided: list[Attack] = []
    if task.budget > 1 and not any_adjacency:
        unproved.append(Beam())
    if task.budget and not any_adjacency:
        undecided.append(Joint() if task.eps else Beam(width=16))
    undecided += [PGD(steps=15, restarts=2), *([SPSA()] if task.subject.program is None else [])]
    undecided += [ImageFGSM(), ImagePGD()]
    if task.subject.program is not None and not any_adjacency:
        undecided.append(FGA(targets=2))
    return Schedule((FGSM(), structure), tuple(unproved), tuple(undecided), use_suspects=True)
