"""Checks a rule registered with :func:`pyg_bound.register_rule` against the layer that it stands for."""

import inspect
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import global_add_pool

from pyg_bound.attacks import attack
from pyg_bound.errors import UnsupportedModelError
from pyg_bound.export import to_batch
from pyg_bound.intake import read_graphs
from pyg_bound.lowering import Replica, Subject
from pyg_bound.lowering.blackbox import disagree
from pyg_bound.lowering.copying import private_copy, require_initialised
from pyg_bound.lowering.probes import probe
from pyg_bound.modes import own_modes
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.norms import Drift, Population, obstacle
from pyg_bound.program.program import Program, spectral_norm
from pyg_bound.randomness import private_randomness
from pyg_bound.threat import Threat
from pyg_bound.verification.features import quick_bounds
from pyg_bound.verification.proved import proved

Caller = Callable[[nn.Module, Data], Tensor]

_CLASSES = 3
_SIZES = (6, 1, 11, 3)
#: A rule may be right near zero and wrong far from it, or the other way round.
_FEATURE_SCALES = (1e-2, 1.0, 1e2, 1e4)
_WEIGHT_RADII = (1e-3, 0.1, 1.0)
_ROUNDING = 1e-9


def check_rule(
    layer: nn.Module, example: Data, *, call: Caller | None = None, eps: float = 0.1, trials: int = 3, seed: int = 0
) -> None:
    """Puts a copy of ``layer`` in a small classifier, and tests what is proved of it on random graphs.

    Three things are checked: the program equals the layer, no sampled change of the weights moves the output by
    more than the drift, and no attack goes below the certified margin. The drift is left out where the
    ``spectral`` bound does not apply, as for a layer that computes a message for each edge.

    Args:
        layer: An instance of the type that the rule was registered for. It is not changed.
        example: A graph with the attributes, and the widths, that the layer reads.
        call: ``call(layer, data)`` gives one row for each node or each graph. By default the forward gets ``x``,
            then whichever of its other parameters the graph has by name.
        eps: How far the attacks move each node's features. Use 0 for integer features.
        trials: How many sets of weights are tried. The first is the layer's own.
        seed: Seeds the weights, the features and the attacks.

    Raises:
        AssertionError: Naming the check that failed.
    """
    if trials < 1:
        raise ValueError(f"trials must be at least 1, not {trials!r}")
    require_initialised(layer)
    threat = Threat(eps)
    with own_modes(), private_randomness(seed):
        given = read_graphs(example, threat)
        model = _Classifier(private_copy(layer)[0], call or _call_by_name, given)
        for trial in range(trials):
            graphs = probe(given, [size + trial for size in _SIZES], noise=1.0 if eps else 0.0)
            try:
                subject = Subject.of(Replica(model), graphs, threat)
            except UnsupportedModelError as refusal:
                failure = "the program does not equal the layer, or cannot be read"
                raise AssertionError(f"{type(layer).__name__}: {failure}. {refusal}") from refusal
            assert subject.program is not None
            found = (
                _inequality(subject, graphs, _FEATURE_SCALES if eps else ())
                or _excess_drift(subject.program, graphs)
                or _beaten_margin(model, subject.program, graphs, threat, seed)
            )
            if found:
                raise AssertionError(f"{type(layer).__name__}: {found} (trial {trial}, seed {seed})")
            for parameter in model.parameters():
                parameter.add_(0.5 * torch.randn_like(parameter))


def _call_by_name(layer: nn.Module, data: Data) -> Tensor:
    names = list(inspect.signature(layer.forward).parameters)[1:]
    known = {**data.to_dict(), "index": data.batch}
    return layer(data.x, **{name: known[name] for name in names if name in known and name != "ptr"})


class _Classifier(nn.Module):
    def __init__(self, layer: nn.Module, call: Caller, example: Graphs) -> None:
        super().__init__()
        self.layer, self.call = layer, call
        graphs = probe(example, _SIZES, noise=0.0)
        output = call(private_copy(layer)[0], to_batch(graphs))
        self.pools = len(output) == graphs.num_nodes
        self.head = nn.Linear(output.size(-1), _CLASSES, dtype=torch.float64, device=output.device)

    def forward(self, data: Data) -> Tensor:
        # The curve keeps errors in different nodes from cancelling in the sum.
        rows = nn.functional.softplus(self.call(self.layer, data), threshold=40)
        return self.head(global_add_pool(rows, data.batch) if self.pools else rows)


def _inequality(subject: Subject, graphs: Graphs, scales: tuple[float, ...]) -> str | None:
    for scale in scales or (1,):
        scaled = graphs.with_x(graphs.features * scale) if scales else graphs
        expected, found = subject.replica.logits(scaled), subject.logits(scaled)
        if bool(disagree(expected, found).any()) or not torch.equal(expected.isfinite(), found.isfinite()):
            gap = float((expected - found).abs().max())
            return f"the program does not equal the layer: they differ by {gap:.3g} on features of size {scale:g}"
    return None


def _excess_drift(program: Program, graphs: Graphs) -> str | None:
    if obstacle(program) or program.edge_attributes:
        return None
    degree = max(int(end.bincount().max()) for end in graphs.edge_index)
    norm = 0.0 if graphs.x is None else float(graphs.x.double().norm(dim=1).max())
    drift = Drift(program, Population(norm, int(graphs.sizes.max()), degree))
    clean = program.logits(graphs)
    for radius in _WEIGHT_RADII:
        allowed = float(drift(torch.full((len(drift.names), 1), radius, dtype=torch.float64)))
        for _ in range(4):
            moved = {}
            for name, role in program.roles.items():
                step = torch.randn_like(program.weights[name])
                moved[name] = program.weights[name] + radius * step / spectral_norm(step, role in ("scale", "slope"))
            found = float((program.with_weights(moved).logits(graphs) - clean).norm(dim=1).max())
            if found > allowed * (1 + _ROUNDING):
                return f"the drift is exceeded: moving each block by {radius:g} gives {found:.3g}, not {allowed:.3g}"
    return None


def _beaten_margin(model: nn.Module, program: Program, graphs: Graphs, threat: Threat, seed: int) -> str | None:
    if not threat.eps:
        return None
    graphs = replace(graphs, y=program.logits(graphs).argmax(1))
    certified = proved(quick_bounds(program, graphs, threat.eps)).amin(1)
    batch = to_batch(graphs)
    batch.y = graphs.y
    excess = certified - attack(model, batch, threat, ["fgsm", "pgd"], seed=seed).attacked_margin
    if bool((excess > _ROUNDING * (1 + certified.abs())).any()):
        return f"an attack beats the certified margin by {float(excess.max()):.3g}"
    return None
