"""Other ways to rank the changed edges of a graph. Each returns a score for every changed edge, highest first."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

from pyg_bound import Threat
from pyg_bound.explain import ChangeExplanation
from pyg_bound.explain.change.convex import divergence
from pyg_bound.explain.change.paths import relaxed
from pyg_bound.intake import read_graphs
from pyg_bound.program.ops import Activate, Linear, Mix, Shift, is_propagation
from pyg_bound.program.program import as_logits

#: GNNExplainer's learning rate, weights of the mask's size and entropy, and weight of a pull towards the wanted size.
MASKS = {"GNNExplainer": (0.01, 0.005, 1.0, 0.0), "GNNExplainer, sized": (0.1, 0.0, 0.1, 0.1)}


def _lead(result: ChangeExplanation, logits: Tensor) -> Tensor:
    rising, falling = result.contrast
    return logits[0, rising] - logits[0, falling]


@torch.enable_grad()
def gradient(result: ChangeExplanation, side: int) -> Tensor:
    """The first-order effect of each flip on the new class's lead, at before (0) or after (1)."""
    change, program = result.selector.change, result.selector.predictor.program
    switches = change.ends[side, None].double().requires_grad_()
    return torch.autograd.grad(_lead(result, program.logits(relaxed(change, side, switches))), switches)[0][0, :-1]


@torch.enable_grad()
def relevance(result: ChangeExplanation, gamma: float) -> Tensor:
    """GNN-LRP with the γ rule: the relevance of the walks through an edge after, less that of those before."""
    change, program = result.selector.change, result.selector.predictor.program
    scores = []
    for side in (0, 1):
        switches = change.ends[side, None].double().requires_grad_()
        graph, gated = relaxed(change, side, switches.detach()), relaxed(change, side, switches)
        true, values = program.values(graph), []
        for op, level, value in zip(program.ops, program.levels, true, strict=True):
            inputs = [values[index] for index in op.inputs]
            if isinstance(op, Linear | Shift) and level == "node":
                weight = program.weights[op.weight]
                values.append(op.apply(inputs, {op.weight: weight + gamma * weight.relu()}))
            elif isinstance(op, Activate):
                values.append(inputs[0] * (value / inputs[0].detach()).nan_to_num(0, 0, 0))
            elif isinstance(op, Mix) and is_propagation(op):
                # The normalisation is held fixed, so that a gate counts the walks through its edge and no others.
                presence = op.wiring.pattern(gated, program.dtype).presence
                values.append(replace(op.wiring.pattern(graph, program.dtype), presence=presence) @ inputs[0])
            else:
                values.append(program.step(op, inputs, graph))
        scores.append(torch.autograd.grad(_lead(result, as_logits(values[-1])), switches)[0][0, :-1])
    return scores[1].where(result.added, scores[0])


@torch.enable_grad()
def masks(results: Sequence[ChangeExplanation], size: int, settings: tuple[float, ...], epochs: int = 100) -> Tensor:
    """GNNExplainer on the changed edges alone, for all pairs at once: masks that keep the new prediction."""
    rate, on_size, on_entropy, on_budget = settings
    changes, program = [result.selector.change for result in results], results[0].selector.predictor.program
    unions = [Data(x=change.both.x[: change.exists.size(1)], edge_index=change.entries) for change in changes]
    graphs = read_graphs(Batch.from_data_list(unions), Threat())
    sign = torch.cat([change.sign for change in changes])
    item = torch.cat([change.item + at * len(change) for at, change in enumerate(changes)])
    wanted = torch.stack([result.logits_after for result in results])
    generator = torch.Generator().manual_seed(0)
    scores = (0.1 * torch.randn(len(results), len(changes[0]), generator=generator).double()).requires_grad_()
    optimiser = torch.optim.Adam([scores], rate)
    for _ in range(epochs):
        mask = scores.sigmoid()
        logits = program.logits(graphs.with_edges(graphs.edge_index, (sign <= 0) + sign * mask.flatten()[item]))
        entropy = torch.nn.functional.binary_cross_entropy_with_logits(scores, mask, reduction="none").mean(1)
        penalty = on_size * mask.sum(1) + on_entropy * entropy + on_budget * (mask.sum(1) - size) ** 2
        optimiser.zero_grad()
        (divergence(wanted, logits) + penalty).sum().backward()
        optimiser.step()
    return scores.detach()


def rankings(results: Sequence[ChangeExplanation], size: int) -> dict[str, Tensor]:
    """``[pairs, changed edges]`` scores by the name of each baseline."""
    each = {
        "row sum": lambda result: result.contributions.sum(1),
        "C·p1": lambda result: result.contributions @ result.logits_after.softmax(0),
        "DeepLIFT": lambda result: result.effects,
        "gradient before": lambda result: gradient(result, 0),
        "gradient after": lambda result: gradient(result, 1),
        "GNN-LRP, γ = 0": lambda result: relevance(result, 0.0),
        "GNN-LRP, γ = 0.25": lambda result: relevance(result, 0.25),
    }
    scores = {name: torch.stack(list(map(score, results))) for name, score in each.items()}
    scores |= {name: masks(results, size, settings) for name, settings in MASKS.items()}
    return {**scores, "random": torch.rand(scores["row sum"].shape, generator=torch.Generator().manual_seed(0))}
