"""The attack that follows a policy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_bound.attacks.base import Attack, Task, register_attack
from pyg_bound.attacks.learned.features import MAX_FLIPS, MAX_NODES, State, hides_gradient, pair_counts
from pyg_bound.attacks.learned.fitting import require_count
from pyg_bound.attacks.learned.policy import Policy
from pyg_bound.attacks.seeding import mix, uniform
from pyg_bound.program.graphs import Graphs

_NEEDS_POLICY = (
    "the attack 'learned' needs a policy here: pass Learned(fit_policy(record(model, graphs, threat, attacks)))"
    " or Learned(Policy.load(path)), all from pyg_bound.attacks.learned. Only a benchmark suite and adversarial"
    " training, which have training graphs to fit one on, take the name alone"
)


@register_attack
@dataclass
class Learned(Attack):
    """Flips what ``policy`` chooses, refreshing the features after each flip, and keeps the worst graph on the way.

    Args:
        samples: With 0 it takes the most probable flip. Otherwise it draws that many trajectories.
        stop_early: Leave a graph alone once it is misclassified.
    """

    flips_edges = True
    policy: Policy = None  # type: ignore[assignment]
    samples: int = 0
    stop_early: bool = True
    name: str = "learned"

    def __post_init__(self) -> None:
        if not isinstance(self.policy, Policy):
            given = f"Learned takes a Policy, not {self.policy!r}; a saved one is Policy.load(path)"
            raise ValueError(_NEEDS_POLICY if self.policy is None else given)
        require_count("samples", self.samples, 0)

    def perturb(self, task: Task) -> Graphs:
        start = worst = task.clean.with_x(task.worst.x)
        program = task.subject.program
        if program is not None and not program.reads_edges:
            return start
        task.fail_where(start.sizes > MAX_NODES, f"more than {MAX_NODES} nodes")
        if self.policy.needs_gradient and hides_gradient(task.subject):
            task.fail_where(start.sizes <= MAX_NODES, "it ran without the gradient, which this model does not give")
        least = torch.full_like(task.seeds, torch.inf, dtype=torch.float32)
        for sample in range(max(1, self.samples)):
            state, origin = State(task.subject, start, start, task.budget), start.indices
            for spent in range(min(task.budget, MAX_FLIPS)):
                live = (pair_counts(state.current) > spent) & (state.current.sizes <= MAX_NODES)
                live = (live & (least[origin] > 0) if self.stop_early else live).nonzero()[:, 0]
                if not len(live):
                    break
                state, origin = state.select(live), origin[live]
                state = state.after(self._choose(state, mix(mix(task.seeds[origin], sample), spent)))
                margin = task.margins(state.current).float().nan_to_num(-torch.inf)
                lower = (margin < least[origin]).nonzero()[:, 0]
                worst = worst.replaced(origin[lower], state.current.select(lower))
                least[origin[lower]] = margin[lower]
        return worst

    def _choose(self, state: State, seeds: Tensor) -> Tensor:
        mixture, chosen = self.policy.mixture(seeds.device), seeds.new_zeros(len(seeds), 2)
        for graphs, pairs, choices in state.blocks(self.policy.needs_gradient):
            scores = mixture.log_probabilities(choices)
            if self.samples:
                # Gumbel noise, tied to the pair and not to its column, which varies with the batch.
                scores -= (-uniform(mix(seeds[graphs, None], mix(pairs[:, 0] * MAX_NODES, pairs[:, 1]))).log()).log()
            # In float32 symmetric flips tie, and the first wins.
            chosen[graphs] = pairs[scores.float().argmax(1)]
        return chosen
