from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data

from pyg_bound import BoundHook, Effort, Threat
from pyg_bound.intake import read_graphs
from pyg_bound.program import influence
from pyg_bound.program.influence import pair_tiles
from pyg_bound.program.intervals import Interval
from pyg_bound.program.ops import Mix, is_propagation
from pyg_bound.program.program import margins
from pyg_bound.verification import feature_bound
from pyg_bound.verification.any_adjacency import any_adjacency_bounds
from pyg_bound.verification.flip_relaxation import relax_flips
from pyg_bound.verification.rewired import any_range, flipped_range
from pyg_bound.verification.structure import structure_bound
from pyg_bound.verification.twins import is_canonical, previous_twins
from tests.support.graphs import SEEDS, build, case, flip_sets, labelled_by, margin, pgd, rewirings, undirected
from tests.support.zoo import ZOO

DEFAULT, FAST = Effort.resolve("default"), Effort.resolve("fast")
every_model = pytest.mark.parametrize("name", ZOO)
relaxable = pytest.mark.parametrize("name", [name for name in ZOO if name != "edge-values"])


def all_flipped(graph, budget):
    """Each flip set of one to ``budget`` pairs, and the graphs that they give."""
    for count in range(1, budget + 1):
        flips = flip_sets(graph.num_nodes, count)
        yield flips, graph.flipped(torch.zeros(len(flips), dtype=torch.long), flips)


def pair_costs(graph, costs):
    return torch.cat([tile.costs[0] for tile in pair_tiles(graph, costs, graph.indices)], 1)


def summed(table, flips):
    return table[:, flips[..., 0], flips[..., 1]].sum(2).T


@every_model
@pytest.mark.parametrize(("budget", "size"), [(1, 7), (2, 7), (3, 6)])
@settings(max_examples=2)
@given(seed=SEEDS)
def test_the_verdict_equals_brute_force(name, budget, size, seed):
    model, program, listed, graphs = case(name, seed, (2, size))
    with torch.no_grad():
        robust = torch.stack([margin(model, rewirings(graph, budget)).min() for graph in listed])
        known = margins(program.logits(graphs), graphs.y)
        # Thresholds just either side of the truth leave no room for a missed flip set.
        for threshold in (float(robust[1]) - 1e-7, float(robust[1]) + 1e-7):
            bounds = structure_bound(program, graphs, 0.0, budget, known, threshold, DEFAULT).bounds
            assert (bounds <= robust + 1e-9).all()
            assert torch.equal(bounds > threshold, robust > threshold)


@every_model
@settings(max_examples=2)
@given(seed=SEEDS, budget=st.sampled_from([1, 2, 10]), effort=st.sampled_from([FAST, Effort(0, 0, 9), DEFAULT]))
def test_flips_with_eps_are_sound_at_any_effort(name, seed, budget, effort):
    model, program, listed, graphs = case(name, seed, (1, 3, 4))
    robust = torch.stack([pgd(model, rewirings(graph, budget), 0.05, steps=4, restarts=1).min() for graph in listed])
    with torch.no_grad():
        known = feature_bound(program, graphs, 0.05, 0.0, effort)
        assert (structure_bound(program, graphs, 0.05, budget, known, 0.0, effort).bounds <= robust + 1e-9).all()


@relaxable
@settings(max_examples=3)
@given(seed=SEEDS, budget=st.sampled_from([1, 1, 2, 3]), eps=st.sampled_from([0.0, 0.0, 0.1]))
def test_each_flip_set_costs_at_least_its_flips(name, seed, budget, eps):
    _, program, _, graph = case(name, seed, (6,))
    relaxed = relax_flips(program, graph, eps, budget)
    table = pair_costs(graph, relaxed.costs)
    for flips, flipped in all_flipped(graph, budget):
        noise = torch.randn(flipped.x.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
        found = program.logits(flipped.with_x(flipped.x + eps * torch.nn.functional.normalize(noise)))
        leads = (found[:, graph.y] - found)[:, torch.arange(found.size(1)) != graph.y]
        assert (relaxed.base + summed(table, flips) <= leads + 1e-9).all()


@relaxable
@settings(max_examples=3)
@given(seed=SEEDS, budget=st.sampled_from([1, 2, 4]), spread=st.sampled_from([0.0, 0.3]))
def test_one_propagation_stays_within_its_ranges_and_costs(name, seed, budget, spread):
    """Whole models leave slack. One step on its own is tight, and for one flip of exact values it is exact."""
    _, program, _, graph = case(name, seed, (5,))
    op, values = next(filter(is_propagation, program.ops)), program.values(graph)
    generator = torch.Generator().manual_seed(seed)
    centre, weights = (
        values[op.inputs[0]],
        torch.randn(5, 1, program.widths[op.inputs[0]], generator=generator).double(),
    )
    spans = [Interval.around(t, torch.full_like(t, spread)) if spread else Interval.point(t) for t in (centre, weights)]
    ranges = [flipped_range(op, graph, spans[0], budget), any_range(op, graph, spans[0])]
    for flips, flipped in all_flipped(graph, budget):
        inputs = [values[index].repeat(len(flips), 1) for index in op.inputs]
        inputs[0] = inputs[0] + spread * torch.randn(inputs[0].shape, generator=generator).sign().double()
        output = program.step(op, inputs, flipped).view(len(flips), 5, -1)
        assert all(((span.lower - 1e-9 <= output) & (output <= span.upper + 1e-9)).all() for span in ranges)
        if isinstance(op, Mix):
            before = program.step(op, inputs, graph.select(flipped.indices * 0)).view_as(output)
            change = ((output - before) * weights[:, 0]).sum((1, 2)) - spread * (output - before).abs().sum((1, 2))
            bound = summed(pair_costs(graph, influence.flip_costs(op.wiring, graph, spans[1], spans[0], budget)), flips)
            assert (bound[:, 0] <= change + 1e-9).all()
            assert spread or budget > 1 or torch.allclose(bound[:, 0], change, atol=1e-9)


@relaxable
@settings(max_examples=2)
@given(seed=SEEDS, scale=st.sampled_from([0.1, 1.0]))
def test_any_adjacency_against_all_graphs_on_five_nodes(name, seed, scale):
    _, program, _, graphs = case(name, seed, (1, 3, 5), scale=scale)
    bounds = any_adjacency_bounds(program, graphs, 0.0).amin(1)
    for index in graphs.indices:
        graph = graphs.select(index[None])
        versions = [
            graph,
            *(flipped for _, flipped in all_flipped(graph, graph.num_nodes * (graph.num_nodes - 1) // 2)),
        ]
        assert bounds[index] <= min(margins(program.logits(each), each.y).min() for each in versions) + 1e-9


def test_small_messages_are_proved_harmless_on_a_graph_too_large_for_boxes():
    model = build("mpgnn-tied")
    model.W[0].lin.weight.data *= 0.02
    batch = labelled_by(model, [Data(x=torch.ones(3000, 3, dtype=torch.float64), edge_index=undirected([(0, 1)]))])
    out = BoundHook(model, Threat(0.0, "any"), attacks=[], effort="fast")(batch)
    star = Batch.from_data_list([Data(x=batch.x, edge_index=undirected((0, i) for i in range(1, 3000)), y=batch.y)])
    assert 0 < out.certified_margin <= margin(model, star)


def test_twins_prune_flip_sets_but_no_outcome():
    x = torch.eye(3, dtype=torch.float64)[[0, 1, 1, 1, 2, 1, 1, 1, 2]]
    graph = read_graphs(Data(x=x, edge_index=undirected([(0, 1), (0, 2), (0, 3), (0, 4), (3, 3), (4, 7)])), Threat())
    twins, program = previous_twins(graph), case("gcn-deep", 0, (1,))[1]
    assert twins.tolist() == [-1, -1, 1, -1, -1, -1, 5, -1, -1]
    for flips, flipped in all_flipped(graph, 2):
        kept = torch.stack([is_canonical(twins, flipped.y * 0, flips[:, : k + 1]) for k in range(flips.size(1))]).all(0)
        outcomes = program.logits(flipped).sum(1)
        assert kept.float().mean() < 0.8
        assert (outcomes[:, None] - outcomes[kept]).abs().amin(1).max() < 1e-12


def test_a_graph_cut_into_many_tiles_gets_the_same_bound(monkeypatch):
    model, _, listed, _ = case("gcn", 3, (9, 30))
    batch = Batch.from_data_list(listed)
    whole = BoundHook(model, Threat(flips=1), attacks=[])(batch).certified_margin
    monkeypatch.setattr(influence, "_TILE", 128)
    assert torch.allclose(BoundHook(model, Threat(flips=1), attacks=[])(batch).certified_margin, whole)
    assert whole.isfinite().all()


@pytest.mark.parametrize(("flips", "budget"), [(1, 1), (2, 2), ("any", 6)])
def test_a_black_box_is_proved_by_enumeration(flips, budget):
    model, _, listed, _ = case("gin", 5, (1, 2, 3, 4, 4, 4, 4))
    robust = torch.stack([margin(model, rewirings(graph, budget)).min() for graph in listed])
    out = BoundHook(model, Threat(flips=flips), blackbox=True, attacks=[])(Batch.from_data_list(listed))
    assert torch.equal(out.certified_margin > 0, robust > 0)
    assert torch.allclose(out.certified_margin[robust > 0], robust[robust > 0])


def test_running_out_of_effort_leaves_a_robust_graph_unproved():
    model, _, listed, _ = case("gcn-deep", 0, (7,))
    model.head.bias.data[listed[0].y] += 0.01 - margin(model, rewirings(listed[0], 2)).min().item()
    verdicts = [BoundHook(model, Threat(flips=2), effort=Effort(0, 0, work))(listed[0]) for work in (50, 50_000)]
    assert [bool(out.certified_margin > 0) for out in verdicts] == [False, True]


@pytest.mark.parametrize("name", ["gcn", "gcn-no-loops", "sage", "affine-normalised"])
@pytest.mark.parametrize("size", [3, 4])
def test_two_flips_interact_within_their_costs(name, size):
    """With one channel and sparse values there is no slack to hide a term, on any graph of this size."""
    wiring = next(filter(is_propagation, case(name, 0, (1,))[1].ops)).wiring
    empty = Data(x=torch.ones(size, 1), edge_index=undirected([]), y=torch.tensor([0]))
    graphs, flips = read_graphs(rewirings(empty, 6), Threat()), flip_sets(size, 2)
    graphs, generator = graphs.select(graphs.indices.repeat(40)), torch.Generator().manual_seed(0)
    values, weights = torch.randint(-1, 2, (2, graphs.num_nodes, 1), generator=generator).double()

    def output(each):
        return (weights[each.node_attrs["at"]] * (wiring.pattern(each, torch.float64) @ each.x)).view(-1, size).sum(1)

    graphs = replace(graphs, x=values, node_attrs={"at": torch.arange(graphs.num_nodes)})
    flipped = graphs.flipped(graphs.indices.repeat_interleave(len(flips)), flips.repeat(len(graphs), 1, 1))
    change = output(flipped).view(len(graphs), -1) - output(graphs)[:, None]
    costs = influence.flip_costs(wiring, graphs, Interval.point(weights[:, None]), Interval.point(values), 2)
    table = next(pair_tiles(graphs, costs, graphs.indices)).costs[:, 0]
    assert (change + 1e-12 >= summed(table, flips).T).all()
