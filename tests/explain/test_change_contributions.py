"""Contributions, against the model itself and against paths taken one by one."""

from itertools import pairwise, product

import pytest
import torch
import torch_geometric.nn as gnn
from hypothesis import given
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_dense_adj

from pyg_bound.explain import explain_change
from tests.support.graphs import SEEDS, build, logits, random_graph, undirected
from tests.support.zoo import ZOO, AffineConv, Custom, Net, W

WITHOUT_PATHS = {"sage-max", "sage-min", "sage-multi", "median", "edge-values", "residual"}
WITHOUT_PATHS |= {"gat", "gat-bare", "stock-gat"}


def rewired(seed, nodes=6, simple=True):
    before = random_graph(nodes, seed, simple=simple)
    return before, Data(x=before.x, edge_index=random_graph(nodes, seed + 1, simple=simple).edge_index, y=before.y)


def seeded(make, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return make().double().eval()


def explained(result):
    return result.contributions.sum(0) + result.feature_share + result.node_share


def close(first, second, tolerance=1e-10):
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ZOO)
def test_contributions_sum_to_the_change_and_exchanging_the_graphs_negates_them(name):
    # Flips alone; then directed and repeated edges, other features and a new node.
    pairs = [rewired(1), (random_graph(6, 4, simple=False), random_graph(7, 14, simple=False))]
    before, after = map(Batch.from_data_list, zip(*pairs, *(pair[::-1] for pair in pairs), strict=True))
    model = build(name)
    results = explain_change(model, before, after, size=100)
    changes = (logits(model, after) - logits(model, before)).detach()
    for result, change in zip(results, changes, strict=True):
        assert (result.method == "paths") == (name not in WITHOUT_PATHS)
        found = explained(result) + (result.residual if result.method == "gradients" else 0)
        close(
            *(
                (value - value.mean() if name in ("residual", "clamps", "sequential") else value)
                for value in (found, change)
            )
        )
        assert (
            result.residual.abs().max()
            <= 0.02 * (result.logits_after - result.node_share - result.logits_before).abs().max()
        )
    close(results[0].feature_share.abs() + results[0].node_share.abs(), 0 * changes[0])
    assert [result.directed for result in results] == [False, True] * 2
    for forth, back in zip(results[:2], results[2:], strict=True):
        assert torch.equal(forth.edges, back.edges) and torch.equal(forth.added, back.removed)
        close(forth.contributions, -back.contributions)
        close(forth.feature_share, -back.feature_share)


@given(SEEDS)
def test_grouped_contributions_equal_enumerated_paths(seed):
    size, graphs = 4, rewired(seed, nodes=4, simple=bool(seed % 2))
    layers = [(3, W), (W, W), (W, W)]
    convs = lambda: [gnn.GCNConv(*sides, normalize=False, bias=False) for sides in layers]  # noqa: E731
    model = seeded(lambda: Net(convs(), 3, torch.tanh, gnn.global_add_pool), seed).requires_grad_(False)
    for graph in graphs:
        graph.edge_index = graph.edge_index.unique(dim=1)
    weights = [conv.lin.weight.T for conv in model.convs]
    adjacency = [to_dense_adj(graph.edge_index, max_num_nodes=size)[0].double() for graph in graphs]
    inputs = [[], []]
    for side in (0, 1):
        h = graphs[side].x
        for weight in weights:
            inputs[side].append(adjacency[side].T @ h @ weight)
            h = inputs[side][-1].tanh()
    result = explain_change(model, *graphs, swaps="none")
    expected = torch.zeros(size, size, 3).double()
    for side, walk in product((0, 1), product(range(size), repeat=len(layers) + 1)):
        steps = list(pairwise(walk))
        flipped = [layer for layer, step in enumerate(steps) if not adjacency[1 - side][step]]
        if flipped and all(adjacency[side][step] for step in steps):
            value = graphs[side].x[walk[0]]
            for layer, weight in enumerate(weights):
                old, new = (inputs[each][layer][walk[layer + 1]] for each in (0, 1))
                start, end = (0 * old, (old, new)[side]) if layer < flipped[-1] else (old, new)
                slope = ((end.tanh() - start.tanh()) / (end - start)).where(end != start, 1 - end.tanh() ** 2)
                value = value @ weight * slope
            pivot = steps[flipped[-1]]
            expected[pivot if result.directed else tuple(sorted(pivot))] += (2 * side - 1) * value @ model.head.weight.T
    close(result.contributions, expected[tuple(result.edges)])


def test_changes_that_cancel_at_a_node_pass_through_the_derivative():
    model = Custom(lambda m, d: gnn.global_add_pool(m.conv(d.x, d.edge_index).tanh(), d.batch), conv=gnn.SimpleConv())
    x = torch.tensor([[0.0], [0.5], [0.5]])
    before, after = (Data(x=x, edge_index=torch.tensor([[source], [0]])) for source in (1, 2))
    effect = 0.5 * (1 - torch.tensor(0.5).double().tanh() ** 2)
    close(explain_change(model, before, after).contributions[:, 1], torch.stack([-effect, effect]))


def test_a_change_in_normalisation_is_shared_equally_by_the_flips_at_either_end():
    conv = gnn.GCNConv(1, 1, bias=False)
    torch.nn.init.ones_(conv.lin.weight)
    model = Custom(lambda m, d: gnn.global_add_pool(m.conv(d.x, d.edge_index), d.batch), conv=conv)
    x = torch.tensor([[1.0], [0], [0], [0]])
    before, after = (
        Data(x=x, edge_index=undirected([(0, 1)])),
        Data(x=x, edge_index=undirected([(0, 1), (0, 2), (1, 3)])),
    )
    # Node 0 sends to itself (1/2, then 1/3), to node 1 (1/2, then 1/3), and now to node 2.
    expected = torch.tensor([6**-0.5 - 1 / 6 - 1 / 12, -1 / 12], dtype=torch.float64)
    close(explain_change(model, before, after).contributions[:, 1], expected)


def test_sums_hold_with_a_value_for_each_edge():
    model = seeded(lambda: Net([gnn.EdgeConv(gnn.MLP([6, W, W], norm=None), aggr="mean"), AffineConv(W, W)], 3))
    result = explain_change(model, *rewired(2))
    assert result.method == "paths" and result.residual.abs().max() < 1e-12 < result.contributions.abs().max()


@pytest.mark.parametrize(
    ("conv", "loop"), [(gnn.GCNConv, 0), (gnn.GCNConv, 1), (gnn.ClusterGCNConv, 1), (gnn.ARMAConv, 1)]
)
def test_a_new_weight_is_a_change_if_the_model_reads_weights(conv, loop):
    reads = conv is not gnn.ClusterGCNConv

    def step(m, d):
        return gnn.global_add_pool(m.conv(d.x, d.edge_index, *[d.edge_weight] * reads).tanh(), d.batch)

    model = seeded(lambda: Custom(step, conv=conv(3, 2)))
    x, edges = random_graph(3, 0).x, torch.tensor([[0, 1, 1, 2, 2], [1, 0, 2, 1, 2]])
    weights = ([1.0, 1, 2, 2, 1], [1.0, 1, 3, 3, 1 + loop])
    graphs = [
        Batch.from_data_list([Data(x=x, edge_index=edges, edge_weight=torch.tensor(w).double())]) for w in weights
    ]
    (result,) = explain_change(model, *graphs)
    assert result.edges.T.tolist() == [[1, 2], [2, 2]][: reads * (1 + loop)] and set(result.kinds) <= {"altered"}
    close(result.contributions.sum(0), (model(graphs[1]) - model(graphs[0]))[0].detach())


def test_all_methods_agree_on_a_linear_model():
    model = seeded(lambda: Net([gnn.GraphConv(3, W)], 3, act=torch.nn.Identity()))
    results = [explain_change(model, *rewired(1), method=name) for name in ("paths", "gradients", "orders")]
    assert [result.method for result in results] == ["paths", "gradients", "orders"]
    for result in results[1:]:
        close(result.contributions, results[0].contributions)


def test_gradients_report_their_residual_and_give_way_where_weight_zero_is_not_absence():
    # Attention gives a node's only neighbour its whole weight, however faint the edge.
    x = random_graph(4, 0).x
    graphs = Data(x=x, edge_index=undirected([(0, 1)])), Data(x=x, edge_index=undirected([(0, 1), (2, 3)]))
    model = build("gat-bare")
    forced, chosen = (explain_change(model, *graphs, method=method) for method in ("gradients", "auto"))
    close(forced.residual, forced.logits_after - forced.logits_before)
    assert "residual " in repr(forced) and chosen.method == "orders" and chosen.residual.abs().max() < 1e-12
    assert explain_change(build("gat"), *graphs).method == "gradients"


def test_added_nodes_and_moved_features_have_their_own_shares():
    model, before = build("gin"), random_graph(5, 1)
    grown = Data(x=torch.cat([before.x, before.x[:1]]), edge_index=before.edge_index)
    moved = Data(x=before.x + 1, edge_index=before.edge_index)
    for after, share, other in ((grown, "node_share", "feature_share"), (moved, "feature_share", "node_share")):
        result = explain_change(model, before, after)
        assert result.contributions.shape == (0, 3) and not getattr(result, other).any()
        close(getattr(result, share), result.logits_after - result.logits_before)


def _two_layers(first, second, finish=lambda out: out):
    return Custom(lambda m, d: finish(m.b(m.a(d.x, d.edge_index).tanh(), d.edge_index)), a=first, b=second)


NODE_MODELS = {
    "gcn": (lambda: _two_layers(gnn.GCNConv(3, W), gnn.GCNConv(W, 3), lambda out: out.log_softmax(1)), "paths"),
    "binary": (
        lambda: _two_layers(gnn.SAGEConv(3, W), gnn.SAGEConv(W, 1), lambda out: out.view(-1).sigmoid()),
        "paths",
    ),
    "gat": (lambda: _two_layers(gnn.GATConv(3, W), gnn.GATConv(W, 3)), "gradients"),
    "black-box": (lambda: _two_layers(gnn.TransformerConv(3, W), gnn.GCNConv(W, 3)), "orders"),
}


@pytest.mark.parametrize("name", NODE_MODELS)
@pytest.mark.parametrize("directed", [False, True])
def test_a_node_of_a_growing_graph(name, directed):
    make, method = NODE_MODELS[name]
    model, x = seeded(make), random_graph(10, 0).x
    chain = [(node + 1, node) for node in range(8)]
    edges = [chain, [*chain[:7], (9, 0), (5, 2)]]
    edges = [torch.tensor(pairs).T if directed else undirected(pairs) for pairs in edges]
    before, after = Data(x=x[:9], edge_index=edges[0], y=torch.arange(9)), Data(x=x, edge_index=edges[1])
    result = explain_change(model, before, after, node=0)
    with torch.no_grad():
        old, new = (model(graph)[0] for graph in (before, after))
    old, new = (torch.stack([1 - out, out]).log() if name == "binary" else out for out in (old, new))
    close(result.logits_before.softmax(0), old.softmax(0))
    close(result.logits_after.softmax(0), new.softmax(0))
    assert result.method == method and result.residual.abs().max() < (1e-3 if method == "gradients" else 1e-12)
    effects = dict(zip(map(frozenset, result.edges.T.tolist()), result.contributions.abs().amax(1), strict=True))
    assert effects[frozenset((0, 9))] > 1e-3 and effects[frozenset((7, 8))] < 1e-15
    # Two hops away, an edge matters only through the degree that GCN reads.
    assert (effects[frozenset((2, 5))] > 1e-12) == (name == "gcn")
    assert len(result.selection.index) == 1 + (name == "gcn")
    assert result.selection.kl_applied + result.selection.kl_undone < 1e-12


def test_a_mean_gives_no_share_to_a_flip_at_the_sender():
    x = random_graph(4, 0).x
    before, after = (Data(x=x, edge_index=undirected(pairs)) for pairs in ([(0, 1)], [(0, 1), (0, 2), (1, 3)]))
    result = explain_change(seeded(lambda: gnn.GraphSAGE(3, W, 1, 2)), before, after, node=0)
    close(result.contributions[0], result.logits_after - result.logits_before)
