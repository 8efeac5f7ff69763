"""The names ``learned`` and ``learned:TEACHER+TEACHER``, where there are training graphs. No file is read here."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from torch import nn
from torch_geometric.data import Data

from pyg_bound.attacks.base import Attack, Task, worse_of
from pyg_bound.attacks.learned.features import MAX_NODES
from pyg_bound.attacks.learned.fitting import fit_policy
from pyg_bound.attacks.learned.policy import Policy
from pyg_bound.attacks.learned.recorder import record, structure_attacks, watched
from pyg_bound.attacks.learned.recording import Recording
from pyg_bound.attacks.learned.replay import Learned
from pyg_bound.program.graphs import Graphs
from pyg_bound.threat import Threat

#: How many training graphs the teachers are recorded on.
RECORDED_GRAPHS = 128
#: It is cheap, and attacks any model.
DEFAULT_TEACHER = "greedy"


def names_learned(attack: object) -> bool:
    return isinstance(attack, str) and attack.partition(":")[0] == Learned.name


def names_policy_file(attack: object) -> bool:
    return names_learned(attack) and str(attack).endswith(".json")


def teachers_of(name: str) -> list[Attack]:
    if names_policy_file(name):
        raise ValueError(f"only a suite can name a policy's file, as {name!r} does; pass Learned(Policy.load(path))")
    return structure_attacks(dict.fromkeys(name.partition(":")[2].split("+")) if ":" in name else DEFAULT_TEACHER)


def taught(name: str, model: nn.Module, training: Iterable[Data], threat: Threat) -> Learned:
    """The attack fitted to its teachers on a trained model. If they choose to flip nothing, it has no preference."""
    graphs = list(islice((graph for graph in training if graph.num_nodes <= MAX_NODES), RECORDED_GRAPHS))
    recording = record(model, graphs, threat, teachers_of(name))
    return Learned(fit_policy(recording) if recording else Policy(), name=name)


class Understudy(Attack):
    """For training: runs and records its teachers on the first graphs, then fits a policy and takes their place."""

    flips_edges = True

    def __init__(self, name: str) -> None:
        self.name, self.teachers = name, teachers_of(name)
        self.recording, self.seen = Recording(), 0
        self.learned: Learned | None = None

    def perturb(self, task: Task) -> Graphs:
        if self.learned is not None:
            return self.learned.perturb(task)
        start, subject = task.clean.with_x(task.worst.x), task.subject
        # The weights under the task's program go on changing, and the recording needs those that it was made on.
        if (program := subject.program) is not None:
            frozen = program.with_weights({name: weight.clone() for name, weight in program.weights.items()})
            subject = replace(subject, program=frozen)
        task = Task(subject, start, start, 0.0, task.budget, task.seeds)
        worst, margin, reasons = start, task.margins(start), []
        for teacher in self.teachers:
            ensemble = watched(teacher, task, start.sizes <= MAX_NODES)
            self.recording += Recording.of(teacher.name, task, ensemble.task.worst)
            worst, margin = worse_of(task, worst, margin, ensemble.task.worst)
            reasons += [f"{name} failed: {reason}" for name, reason in ensemble.failures]
        self.seen += len(start)
        if self.seen >= RECORDED_GRAPHS and self.recording:
            self.learned, self.recording = Learned(fit_policy(self.recording), stop_early=False), Recording()
        elif self.seen >= RECORDED_GRAPHS and reasons:
            raise ValueError(f"{self.name} has nothing to learn from: {'; '.join(reasons)}")
        return worst


def with_understudies(attacks: str | Attack | Iterable[str | Attack]) -> str | list[str | Attack]:
    if isinstance(attacks, str) and not names_learned(attacks):
        return attacks
    listed = [attacks] if isinstance(attacks, str | Attack) else attacks
    return [Understudy(str(attack)) if names_learned(attack) else attack for attack in listed]
