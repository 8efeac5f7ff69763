import pytest
import torch
from hypothesis import given, settings
from torch_geometric.data import Data

from pyg_bound import Threat
from pyg_bound.intake import read_graphs
from pyg_bound.program import composed, local
from pyg_bound.program.composed import ComposedEvaluator
from pyg_bound.program.local import FlipEvaluator
from tests.support.graphs import SEEDS, case, flip_sets, logits, rewirings, undirected
from tests.support.zoo import ZOO


def centred(scores):
    return scores - scores[:, :1]


@pytest.mark.parametrize("name", ZOO)
@settings(max_examples=2)
@given(seed=SEEDS)
def test_local_recomputation_equals_the_model(name, seed):
    model, program, listed, graphs = case(name, seed, (2, 5))
    evaluator, found = FlipEvaluator(program, graphs), []
    for flips in (flip_sets(5, 1)[:1, :0], flip_sets(5, 1), flip_sets(5, 2)):
        found.append(evaluator.logits(torch.ones(len(flips), dtype=torch.long), flips))
    assert torch.allclose(centred(torch.cat(found)), centred(logits(model, rewirings(listed[1], 2))), atol=1e-9)


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("count", [2, 3])
def test_far_and_near_flips_on_a_long_sparse_graph(name, count, monkeypatch):
    """On small graphs every flip reaches every node, which would hide a mistake about distances."""
    monkeypatch.setattr(composed, "_CHUNK", 2**14)
    monkeypatch.setattr(local, "_CHUNK", 2**14)
    generator = torch.Generator().manual_seed(count)
    edges = undirected([*((i, i + 1) for i in range(17)), (3, 18), (5, 5)])
    graph = read_graphs(Data(x=torch.randn(20, 3, generator=generator), edge_index=edges), Threat())
    program = case(name, 1, (1,))[1]
    # Near pairs are listed more than once, so that removals are common.
    pairs = torch.cat([flip_sets(20, 1)[:, 0], *[edges.T[:18]] * 6])
    flips = pairs[torch.randint(len(pairs), (600, count), generator=generator)]
    flips = flips[((flips[..., 0] * 20 + flips[..., 1]).sort().values.diff() != 0).all(1)]
    owner = torch.zeros(len(flips), dtype=torch.long)
    expected = program.logits(graph.flipped(owner, flips))
    assert torch.allclose(FlipEvaluator(program, graph).logits(owner, flips), expected, atol=1e-9)
    if ComposedEvaluator.suits(program, graph.sizes):
        assert torch.allclose(ComposedEvaluator(program, graph).logits(flips), expected, atol=1e-9)
