"""Cases in which the recursion's gains are reached, so that a smaller gain would fail."""

import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Data

from pyg_bound import Limits, Threat
from pyg_bound.bounds import Extent
from pyg_bound.intake import read_graphs
from pyg_bound.lowering import lower
from pyg_bound.program.norms import Drift
from tests.support.graphs import undirected
from tests.support.zoo import Custom

COMPLETE = undirected((i, j) for i in range(9) for j in range(i))
STAR = undirected((0, i) for i in range(1, 9))
SAME, HUB, APART = torch.eye(9)[[0] * 9], torch.eye(9) * (torch.arange(9) == 0), torch.eye(9)


@pytest.mark.parametrize(
    ("conv", "pool", "x", "edges", "reached"),
    [
        (gnn.SimpleConv("sum", "self_loop"), gnn.global_add_pool, SAME, COMPLETE, 1.0),
        (gnn.SimpleConv("mean", "self_loop"), gnn.global_mean_pool, SAME, STAR, 1.0),
        (gnn.SimpleConv("max", "self_loop"), gnn.global_mean_pool, APART, COMPLETE, 1.0),
        (gnn.SimpleConv("sum", "sum"), gnn.global_max_pool, SAME, STAR, 0.3),
        (gnn.APPNP(1, 0.0), gnn.global_mean_pool, SAME, COMPLETE, 1.0),
        (lambda x, _: x, gnn.global_max_pool, APART, STAR, 1.0),
        (lambda x, _: nn.functional.leaky_relu(-x, 3.0), gnn.global_mean_pool, SAME, STAR, 1.0),
        (lambda x, _: (0 * x).sigmoid(), gnn.global_mean_pool, HUB, STAR, 1.0),
        (lambda x, _: 0 * x + 2, gnn.global_mean_pool, HUB, STAR, 1.0),
    ],
)
def test_the_drift_of_the_readout_is_the_norm_of_its_input(conv, pool, x, edges, reached):
    model = Custom(
        lambda m, d: m.head(pool(m.conv(d.x, d.edge_index), d.batch)), conv=conv, head=nn.Linear(9, 2, False)
    )
    data = Data(x=x, edge_index=edges)
    program, graphs = lower(model, data), read_graphs(data, Threat())
    drift = Drift(program, Extent.of(graphs, graphs.y * 0, program).population(Limits(), Threat()))
    true = float(pool(conv(x, edges), graphs.batch).norm())
    assert reached * float(drift.slopes()) - 1e-6 <= true <= float(drift.slopes()) + 1e-6


def test_the_attacked_degree_grows_with_the_budget_up_to_the_graph():
    graphs = read_graphs(Data(x=torch.eye(5), edge_index=undirected([(0, 1), (0, 0)])), Threat())
    assert [Extent.of(graphs, torch.tensor([k]), None).attacked_degree for k in (0, 1, 9)] == [2, 3, 5]
