"""Random graphs, random weights and brute force. The references use the model alone."""

import copy
from functools import cache
from itertools import combinations

import torch
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data

from pyg_bound import Threat
from pyg_bound.intake import read_graphs
from pyg_bound.lowering import lower
from pyg_bound.lowering.snapshot import all_tensors
from tests.support.zoo import ZOO


def build(name, features=3, classes=3, seed=0, scale=1.0):
    """A model of the zoo, or from a builder, in float64 and with biases and statistics that are all non-trivial."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = ZOO.get(name, name)(features, classes).double().eval()
        for path, tensor in model.state_dict().items():
            if path.endswith("running_var"):
                tensor.uniform_(0.3, 2)
            elif tensor.is_floating_point() and not path.endswith(".q"):
                tensor.add_(0.3 * torch.randn_like(tensor)).mul_(scale)
    return model


def undirected(pairs):
    edges = torch.tensor(list(pairs), dtype=torch.long).view(-1, 2).T
    return torch.cat([edges, edges.flip(0)[:, edges[0] != edges[1]]], 1)


def random_graph(nodes, seed, features=3, classes=2, simple=True, discrete=False):
    generator = torch.Generator().manual_seed(seed)
    density = float(torch.rand((), generator=generator)) * 0.7
    mask = torch.rand(nodes, nodes, generator=generator) < density
    if simple:
        edges = undirected(mask.triu(int(seed % 3 > 0)).nonzero().tolist())
    else:
        edges = mask.nonzero().T
        edges = torch.cat([edges, edges[:, :2]], 1)
    x = torch.randn(nodes, features, generator=generator, dtype=torch.float64)
    if discrete:
        x = torch.eye(features, dtype=torch.float64)[(x[:, 0] > 0.5).long()]
    return Data(x=x, edge_index=edges, y=torch.randint(classes, (1,), generator=generator))


def logits(model, batch):
    """The model's own output, read as logits."""
    batch = copy.copy(batch)
    out = model(batch) if hasattr(model, "step") else model(batch.x, batch.edge_index, batch.batch)
    if getattr(model, "finish", None) is torch.sigmoid:
        out = out.logit()
    if isinstance(list(model.children())[-1], torch.nn.Softmax):
        out = out.log()
    out = out.view(batch.num_graphs, -1)
    return torch.cat([0 * out, out], 1) if out.size(1) == 1 else out


def margin(model, batch):
    out = logits(model, batch)
    return out.gather(1, batch.y[:, None])[:, 0] - out.scatter(1, batch.y[:, None], -torch.inf).amax(1)


def labelled_by(model, graphs):
    """A batch that the model classifies correctly, so that there is something to prove."""
    with torch.no_grad():
        predicted = logits(model, Batch.from_data_list(graphs)).argmax(1)
    for graph, label in zip(graphs, predicted, strict=True):
        graph.y = label.view(1)
    return Batch.from_data_list(graphs)


def rewirings(graph, budget):
    """Every graph within ``budget`` flips."""
    size = graph.num_nodes
    stack = []
    for count in range(min(budget, size * (size - 1) // 2) + 1):
        flips = flip_sets(size, count) if count else torch.zeros(1, 0, 2, dtype=torch.long)
        toggled = torch.zeros(len(flips), size, size, dtype=torch.bool)
        toggled[torch.arange(len(flips))[:, None], flips[..., 0], flips[..., 1]] = True
        stack.append(toggled | toggled.mT)
    adjacency = torch.zeros(size, size, dtype=torch.bool).index_put(tuple(graph.edge_index), torch.tensor(True))
    copy_, *ends = (torch.cat(stack) ^ adjacency).nonzero().T
    count = sum(map(len, stack))
    edges, batch = torch.stack(ends) + size * copy_, torch.arange(count).repeat_interleave(size)
    return Batch(x=graph.x.repeat(count, 1), edge_index=edges, y=graph.y.repeat(count), batch=batch)


def pgd(model, batch, eps, steps=30, restarts=2):
    """The least margin that projected gradient descent finds for each graph."""
    generator = torch.Generator().manual_seed(0)
    least = margin(model, batch).detach()
    for restart in range(restarts if eps else 0):
        noise = torch.randn(batch.x.shape, generator=generator, dtype=batch.x.dtype)
        delta = eps * torch.nn.functional.normalize(noise, dim=1) * (restart > 0)
        for step in range(steps):
            moved = copy.copy(batch)
            moved.x = batch.x + delta.requires_grad_()
            found = margin(model, moved)
            least = least.minimum(found.detach())
            direction = torch.nn.functional.normalize(torch.autograd.grad(found.sum(), delta)[0], dim=1)
            delta = (delta.detach() - 2 * eps * 0.85**step * direction).renorm(2, 0, eps)
            delta = delta * (eps / delta.norm(dim=1, keepdim=True).clamp(min=eps))
    return least


SEEDS = st.integers(0, 10**6)


@cache
def _recorded(name):
    return lower(build(name), random_graph(4, 0), Threat(0.1, 1))


def case(name, seed, sizes, simple=True, scale=1.0):
    """A random model of the zoo, its program, and graphs that it classifies correctly, as a list and as one batch."""
    model = build(name, seed=seed, scale=scale)
    listed = [random_graph(size, seed + at, simple=simple, discrete=(seed + at) % 2) for at, size in enumerate(sizes)]
    graphs = read_graphs(labelled_by(model, listed), Threat())
    tensors = {path: tensor.detach() for path, tensor in all_tensors(model).items()}
    return model, _recorded(name).reading(tensors, torch.float64), listed, graphs


def flip_sets(size, count):
    """Every set of ``count`` pairs in lexicographic order, ``[sets, count, 2]``."""
    return torch.tensor(list(combinations(combinations(range(size), 2), count)), dtype=torch.long).view(-1, count, 2)
