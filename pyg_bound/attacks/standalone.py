"""Attacks on their own: a batch in, a batch of attacked graphs out."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch_geometric.data import Data

from pyg_bound.attacks.base import Attack, Task, resolve_attacks
from pyg_bound.attacks.ensemble import Ensemble
from pyg_bound.attacks.schedule import automatic
from pyg_bound.attacks.seeding import content_seeds
from pyg_bound.export import copy_with, feature_dtype, user_features
from pyg_bound.intake import read_graphs, with_targets
from pyg_bound.lowering import Replica
from pyg_bound.lowering.lower import subject_or_black_box
from pyg_bound.modes import own_modes
from pyg_bound.program.parts import budgets, parts
from pyg_bound.program.program import margins
from pyg_bound.threat import Threat


def attack(
    model: nn.Module,
    data: Data,
    threat: Threat,
    attacks: str | Attack | Iterable[str | Attack] = "auto",
    *,
    seed: int = 0,
    forward_kwargs: Mapping[str, Any] | None = None,
) -> Data:
    """A copy of ``data`` whose ``x`` and ``edge_index`` are the worst that the attacks find.

    Each graph's margin on them is in ``attacked_margin``. A graph without ``y`` is moved away from its
    predicted class. A model that cannot be lowered is attacked as a black box. If an attack fails on some
    graphs, a warning names it.
    """
    chosen = resolve_attacks(attacks)
    with own_modes():
        replica = Replica(model, forward_kwargs)
        graphs = read_graphs(data, threat, replica.device)
        subject = subject_or_black_box(replica, graphs, threat)
        changes, margin = [], graphs.y.double()
        for index, budget in parts(graphs, budgets(graphs, threat), threat, subject.program):
            part = graphs.select(index)
            logits = subject.checked_logits(part, threat)
            part = with_targets(part, logits, index)
            task = Task(subject, part, part, threat.eps, budget, content_seeds(part, seed))
            ensemble = Ensemble(task, margins(logits, part.y), feature_dtype(data))
            schedule = automatic(task, threat.flips == "any")
            for each in (*schedule.opening, *schedule.unproved, *schedule.undecided) if chosen is None else chosen:
                ensemble.run(each, part.sizes > 0)
            for (name, reason), count in ensemble.failures.items():
                warnings.warn(f"{name} failed on {count} graph(s): {reason}", stacklevel=2)
            changes.append((index, ensemble.task.worst.without_cache()))
            margin[index] = ensemble.margin
        worst = graphs.replaced_all(changes)
        edges = "edge_index" if threat.flips else None
        result = copy_with(data, worst, user_features(worst, data, "x"), edges, {"attacked_margin": margin})
    for name in graphs.edge_attrs if threat.flips else ():
        del result[name]
    return result
