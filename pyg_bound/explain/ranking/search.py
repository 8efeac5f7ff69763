"""Attacks on a ranking. They bound its stability from above, and never certify."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_bound.attacks.base import ATTACKS, Attack, Task, resolve_attacks
from pyg_bound.attacks.seeding import node_noise
from pyg_bound.errors import unknown_name
from pyg_bound.explain.ranking.items import Items, saliency_of
from pyg_bound.explain.ranking.top import TopK
from pyg_bound.program.segments import take

#: What an attack lowers in each graph, given S, the saliency, the clean saliency and how many of S are still on top.
Objective = Callable[[TopK, Tensor, Tensor, Tensor], Tensor]
#: Symmetric items tie at the clean point, and there they would move together.
_START = 0.1
_HALVINGS = 12


def _next_pair(top: TopK, saliency: Tensor, clean: Tensor, kept: Tensor) -> Tensor:
    """S loses m items exactly when its m-th weakest falls to the m-th strongest outside it. This is the next m."""
    aim = (top.k - kept).minimum(top.outsiders.clamp(max=top.k) - 1)
    pair = top.depth(saliency) == take(aim, top.layout.batch)
    return top.gap(saliency, pair) / top.total(saliency * pair).clamp(min=torch.finfo(saliency.dtype).tiny)


OBJECTIVES: dict[str, Objective] = {
    "erattack": lambda top, saliency, clean, kept: top.gap(saliency),
    "mse": lambda top, saliency, clean, kept: -top.total((saliency - clean).square()),
    "swap": _next_pair,
}
OWN_ATTACKS = (*OBJECTIVES, "random")


def chosen_attacks(attacks: str | Attack | Iterable[str | Attack], over: str) -> dict[str, str | Attack]:
    """By name: the attacks on a ranking, and any attacks on the prediction that move features."""
    chosen: dict[str, str | Attack] = {}
    for each in [attacks] if isinstance(attacks, str | Attack) else attacks:
        if each in OWN_ATTACKS:
            chosen[str(each)] = each
            continue
        if isinstance(each, str) and each not in ATTACKS:
            raise unknown_name("attack", each, [*OWN_ATTACKS, *(ATTACKS if over == "nodes" else ())])
        (attack,) = resolve_attacks([each]) or []
        if over != "nodes" or not attack.moves_features:
            raise ValueError(f"{attack.name!r} cannot move what is ranked; only feature attacks can, with over='nodes'")
        if chosen.setdefault(attack.name, attack) != attack:
            raise ValueError(f"two different attacks have the name {attack.name!r}")
    if not chosen:
        raise ValueError("attacks is empty; for the saliency alone use pyg_bound.explain.saliency")
    return chosen


@dataclass(frozen=True)
class Search:
    """Finds points within the task's ``eps`` of the clean one at which each graph keeps its class."""

    items: Items
    top: TopK
    saliency: Tensor
    task: Task

    def measure(self, attacks: Iterable[str | Attack], steps: int, runs: int, points: int) -> tuple[Tensor, Tensor]:
        """Precision, thickness and order ``[1 + attacks, 3, graphs]``, the clean ones first, and the worst point."""
        items, top = self.items, self.top
        fewest, order = top.standing(self.saliency)
        table, worst = [torch.stack([fewest.double() / top.k, top.gap(self.saliency), order])], items.clean
        for attack in attacks:
            found = []
            for point in self.found_by(attack, steps, runs):
                kept = top.standing(items.saliency(point))[0]
                worst, fewest = point.where(items.spread(kept < fewest), worst), kept.minimum(fewest)
                found.append(torch.stack([kept.double() / top.k, *along(items, top, point, points)]))
            each = torch.stack(found)
            # The clean point is in the ball too, so a lucky way of breaking a tie earns nothing.
            table.append(torch.stack([each[:, 0].amin(0).minimum(table[0][0]), *each[:, 1:].mean(0)]))
        return torch.stack(table).where(top.ranked, torch.nan), worst

    def found_by(self, attack: str | Attack, steps: int, runs: int) -> Iterable[Tensor]:
        if isinstance(attack, Attack):
            return [self.keeping_class(self.items.within(attack.perturb(self.task).features, self.task.eps))]
        if attack == "random":
            return (self.keeping_class(self.random(run)) for run in range(runs))
        return (self.descend(OBJECTIVES[attack], steps, run) for run in range(runs))

    def random(self, run: int, share: float = 1.0) -> Tensor:
        direction = self.items.unit(node_noise(self.items.layout, self.task.seeds, run))
        return self.items.within(self.items.clean + share * self.task.eps * direction, self.task.eps)

    def keeping_class(self, point: Tensor) -> Tensor:
        """The point, with each graph's move halved until its class is back."""
        items = self.items
        for _ in range(_HALVINGS):
            same = items.spread(items.margin(point) > 0)
            if bool(same.all()):
                break
            point = point.where(same, (point + items.clean) / 2)
        return point.where(same, items.clean)

    def descend(self, objective: Objective, steps: int, run: int) -> Tensor:
        """Of the points on a projected, normalised descent, the one that keeps least of S."""
        items, top = self.items, self.top
        best, point = items.clean, self.random(run, 1.0 if run else _START)
        fewest = top.standing(self.saliency)[0]
        lowest = torch.full_like(fewest, torch.inf, dtype=point.dtype)
        for step in range(steps + 1):
            with torch.enable_grad():
                margin, gradient = items.gradient(point.requires_grad_(), differentiable=step < steps)
                saliency = saliency_of(gradient)
                kept = top.standing(saliency.detach())[0]
                value = objective(top, saliency, self.saliency, kept)
                slope = torch.autograd.grad(value.sum(), point)[0] if step < steps else gradient
            point, same = point.detach(), margin > 0
            better = same & value.isfinite() & ((kept < fewest) | ((kept == fewest) & (value < lowest)))
            best = point.where(items.spread(better), best)
            fewest, lowest = kept.where(better, fewest), value.where(better, lowest)
            # A graph whose class has changed climbs its margin until it is back.
            direction = items.unit(slope.where(items.spread(same), -gradient))
            length = self.task.eps * (1 - step / (steps + 1)) ** 2
            point = items.within(point - length * direction, self.task.eps)
        return best


def along(items: Items, top: TopK, point: Tensor, points: int) -> tuple[Tensor, Tensor]:
    """The gap and the share of ordered pairs, averaged by the midpoint rule from the clean point to ``point``."""
    gap = order = point.new_zeros(len(items.layout))
    for index in range(points):
        saliency = items.saliency(items.clean.lerp(point, (index + 0.5) / points))
        gap, order = gap + top.gap(saliency), order + top.standing(saliency)[1]
    return gap / points, order / points
