"""Records attacks on a user's model and graphs."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data

from pyg_bound.attacks.base import Attack, Task, resolve_attacks
from pyg_bound.attacks.ensemble import Ensemble
from pyg_bound.attacks.learned.features import MAX_NODES
from pyg_bound.attacks.learned.recording import Recording
from pyg_bound.attacks.seeding import content_seeds
from pyg_bound.intake import read_graphs, refuse_graphs, with_targets
from pyg_bound.lowering import Replica
from pyg_bound.lowering.lower import subject_or_black_box
from pyg_bound.modes import own_modes
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.parts import budgets, parts
from pyg_bound.randomness import private_randomness
from pyg_bound.threat import Threat


def structure_attacks(attacks: str | Attack | Iterable[str | Attack]) -> list[Attack]:
    if not (chosen := resolve_attacks(attacks)):
        raise ValueError("name the attacks to record, such as ['deeprobust.fga', 'greedy']")
    for attack in chosen:
        if not attack.flips_edges:
            raise ValueError(f"the attack {attack.name!r} flips no edges, so it cannot be recorded")
    return chosen


def watched(attack: Attack, task: Task, mask: Tensor) -> Ensemble:
    """Runs the attack alone. Against an infinite margin every result within the threat is kept, harmful or not."""
    ensemble = Ensemble(task, torch.full_like(task.seeds, torch.inf, dtype=torch.float64), torch.float64)
    ensemble.run(attack, mask)
    return ensemble


def read_all(data: Data | Iterable[Data], threat: Threat, replica: Replica) -> Graphs:
    if not isinstance(data, Data):
        # Starting a DataLoader draws from the global generator.
        with private_randomness():
            listed = [one for each in data for one in (each.to_data_list() if isinstance(each, Batch) else [each])]
        if not listed:
            raise ValueError("there are no graphs to record on")
        data = Batch.from_data_list(listed)
    graphs = read_graphs(data, threat, replica.device)
    refuse_graphs(graphs.sizes > MAX_NODES, f"has more than {MAX_NODES:,} nodes, the most that a policy takes")
    return graphs


def _flips_of(threat: Threat) -> Threat:
    if not isinstance(threat, Threat) or not threat.flips:
        raise ValueError(f"recording needs a threat with edge flips, such as Threat(flips=2), not {threat!r}")
    return Threat(flips=threat.flips)


def tasks_on(replica: Replica, graphs: Graphs, threat: Threat, seed: int) -> Iterator[tuple[Tensor, Task]]:
    subject = subject_or_black_box(replica, graphs, threat)
    for index, budget in parts(graphs, budgets(graphs, threat), threat, subject.program):
        part = graphs.select(index)
        part = with_targets(part, subject.checked_logits(part, threat), index)
        yield index, Task(subject, part, part, 0.0, budget, content_seeds(part, seed))


@own_modes()
def record(
    model: nn.Module,
    graphs: Data | Iterable[Data],
    threat: Threat,
    attacks: str | Attack | Iterable[str | Attack],
    *,
    seed: int = 0,
    forward_kwargs: Mapping[str, Any] | None = None,
) -> Recording:
    """Runs each structure attack alone on the graphs that ``model`` gets right, and keeps its flips.

    ``graphs`` is a graph, batch, list, dataset or loader. Features stay fixed whatever ``threat.eps`` is. If an
    attack fails on some graphs a warning names it, and if that leaves no flips at all it is an error.
    """
    chosen, threat, replica = structure_attacks(attacks), _flips_of(threat), Replica(model, forward_kwargs)
    recording, failures = Recording(), Counter[tuple[str, str]]()
    for _, task in tasks_on(replica, read_all(graphs, threat, replica), threat, seed):
        correct = task.margins(task.clean) > 0
        for attack in chosen:
            ensemble = watched(attack, task, correct)
            recording += Recording.of(attack.name, task, ensemble.task.worst)
            failures += ensemble.failures
    notes = [f"{name} failed on {count} graph(s): {reason}" for (name, reason), count in failures.items()]
    if notes and not recording:
        raise ValueError(f"nothing was recorded: {'; '.join(notes)}")
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return recording


@own_modes()
def record_observed(
    model: nn.Module,
    graphs: Data | Iterable[Data],
    attacked: Data | Iterable[Data],
    threat: Threat,
    source: str = "observed",
    *,
    forward_kwargs: Mapping[str, Any] | None = None,
) -> Recording:
    """The flips that turned each of ``graphs`` into its counterpart in ``attacked``, whoever made them."""
    threat, replica = _flips_of(threat), Replica(model, forward_kwargs)
    before, after = read_all(graphs, threat, replica), read_all(attacked, threat, replica)
    if len(before) != len(after):
        raise ValueError(f"there are {len(before)} clean graphs but {len(after)} attacked ones")
    refuse_graphs(before.sizes != after.sizes, "has another number of nodes than its attacked version")
    flips = torch.bincount(before.batch[before.differences(after)[0]], minlength=len(before))
    refuse_graphs(flips > budgets(before, threat), f"was changed by more than the threat of {threat}")
    tasks = tasks_on(replica, before, threat, 0)
    return sum((Recording.of(source, task, after.select(index)) for index, task in tasks), Recording())
