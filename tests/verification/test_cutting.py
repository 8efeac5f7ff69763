"""What the verifier cuts, forgets, groups or skips to save time and memory changes none of its results."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from torch_geometric.data import Batch, Data

from pyg_bound import BoundHook, InvalidGraphError, Threat
from pyg_bound.attacks import attack
from pyg_bound.lowering import replica
from pyg_bound.program.dots import Dots
from pyg_bound.program.segments import distinct_rows
from pyg_bound.verification import features, gated_norms, tuning
from pyg_bound.verification.any_adjacency import boxes
from pyg_bound.verification.coupling import TunableBound
from pyg_bound.verification.features import quick_bounds, rival_bounds
from pyg_bound.verification.noise import Ball
from pyg_bound.verification.relaxation import Relaxation
from pyg_bound.verification.substitution import back_substitute
from tests.support.graphs import build, case, random_graph, undirected
from tests.support.zoo import ZOO

CONE_ROWS = 4000
REFINE = partial(back_substitute, cone_rows=CONE_ROWS)
SIZES, EPS = (3, 1, 6, 4, 5), torch.tensor([0.3, 0.05, 0.1, 0.2, 0.4], dtype=torch.float64)
assert_same = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-11)


def drawing(seed=0):
    return partial(torch.randn, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@cache
def small_case(name):
    return case(name, 1, SIZES, simple=False)


def gathered(node, entries, nodes):
    return (entries[:, None] * nodes[node]).sum(2)


@pytest.mark.parametrize("node", [[2, 0, 2, 3, 2], [1], []], ids=str)
@pytest.mark.parametrize(("directions", "width"), [(1, 1), (3, 2)])
def test_dots_and_their_gradients_are_those_of_gathering(node, directions, width):
    draw, node = drawing(), torch.tensor(node, dtype=torch.long)
    entries = draw(len(node), width).requires_grad_()
    nodes = draw(width, directions, 4).permute(2, 1, 0).requires_grad_()
    dots, expected = Dots.at(node, nodes), gathered(node, entries, nodes)
    assert_same(dots(entries, nodes), expected)
    found = torch.autograd.grad(dots(entries, nodes).sum(), (entries, nodes))
    assert_same(found, torch.autograd.grad(expected.sum(), (entries, nodes)))
    assert torch.autograd.gradcheck(dots, (entries, nodes))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_number_that_is_not_finite_reaches_just_the_dots_that_read_it(bad):
    draw, node = drawing(), torch.tensor([2, 0, 2, 3])
    entries, nodes = draw(4, 3), draw(5, 2, 3)
    entries[0, 1], entries[3, 0], nodes[2, 0, 1], nodes[4] = 0, bad, bad, bad
    dots = Dots.at(node, nodes)
    assert_same(dots(entries, nodes), gathered(node, entries, nodes), equal_nan=True)
    assert dots(torch.ones_like(entries), torch.ones_like(nodes)).eq(3).all()


def scrambled(bound):
    """The bound at other parameters than the first, which are much alike."""
    draw = drawing()
    return replace(bound, parameters={key: draw(value.shape).sigmoid() for key, value in bound.parameters.items()})


@pytest.mark.parametrize("name", ZOO)
def test_cutting_out_graphs_equals_building_afresh_on_them(name):
    _, program, _, graphs = small_case(name)
    kept = torch.tensor([False, True, True, False, True])
    whole = Relaxation(program, graphs, EPS, REFINE, lean=True)
    fresh = Relaxation(program, graphs.select(kept.nonzero()[:, 0]), EPS[kept], REFINE)
    assert_same(rival_bounds(whole.keeping(kept)), rival_bounds(fresh))

    tunable, expected = (TunableBound.start(each, CONE_ROWS) for each in (whole, fresh))
    assert_same(tunable.keeping(kept)[0](), expected())
    tunable = scrambled(tunable)
    leads, (cut, rows) = tunable(), tunable.keeping(kept)
    assert_same(cut(), leads[kept])
    assert all(torch.equal(cut.parameters[key], value[rows[key]]) for key, value in tunable.parameters.items())


def test_a_cut_may_leave_no_unit_to_couple():
    _, program, _, graphs = case("gcn", 1, SIZES)
    kept = torch.tensor([False, False, True, False, False])
    whole = TunableBound.start(Relaxation(program, graphs, EPS.masked_fill(kept, 1e-9), lean=True), CONE_ROWS)
    cut = whole.keeping(kept)[0]
    assert cut.cones and not any(len(cones.row) for cones in cut.cones.values())
    assert_same(cut(), whole()[kept])
    assert_same(tuning.tune(cut, -EPS[kept] - torch.inf, torch.inf, 2), whole()[kept].amin(1))


@pytest.mark.parametrize("name", ["gcn", "gin", "sage-max"])
def test_dropping_proved_graphs_while_tuning_changes_no_bound(name, monkeypatch):
    _, program, _, graphs = case(name, 1, SIZES)
    relaxation = Relaxation(program, graphs, EPS, REFINE, lean=True)
    known, cuts, keeping = torch.full_like(EPS, -torch.inf), [], TunableBound.keeping
    monkeypatch.setattr(TunableBound, "keeping", lambda bound, kept: cuts.append(kept) or keeping(bound, kept))

    def tuned(threshold, steps, worth_cutting):
        monkeypatch.setattr(tuning, "_WORTH_CUTTING", worth_cutting)
        return tuning.tune(TunableBound.start(relaxation, CONE_ROWS), known, threshold, steps)

    # The middle graph passes this a step after the best two, so that there is a second cut.
    threshold = float(tuned(torch.inf, 1, 2).median()) + 1e-9
    expected = tuned(threshold, 5, 2)
    assert not cuts
    assert_same(tuned(threshold, 5, 1e-9), expected)
    assert len(cuts) >= 2


@pytest.mark.parametrize("name", ZOO)
def test_forgetting_values_changes_no_bound(name):
    _, program, _, graphs = small_case(name)
    for options in [{"refine": REFINE}, *[{"override": boxes(graphs)}] * (name in ("gcn", "gat", "residual"))]:
        lean, full = (Relaxation(program, graphs, EPS, lean=lean, **options) for lean in (True, False))
        assert torch.equal(rival_bounds(lean), rival_bounds(full))
        assert sum(map(torch.numel, lean.centres)) < sum(map(torch.numel, full.centres))


@pytest.mark.parametrize("name", ["gcn", "gat", "edge-values"])
@pytest.mark.parametrize("numbers", [1, 300, 500])
def test_rivals_in_groups_get_the_bounds_of_all_at_once(name, numbers, monkeypatch):
    batch = Batch.from_data_list([random_graph(size, size, classes=8) for size in SIZES])
    subject, graphs = BoundHook(build(name, classes=8), Threat(0.1)).read(batch)
    expected = quick_bounds(subject.program, graphs, EPS)
    monkeypatch.setattr(features, "_COEFFICIENTS", numbers)
    assert expected.shape == (len(SIZES), 7)
    assert_same(quick_bounds(subject.program, graphs, EPS), expected)


@pytest.mark.parametrize("gates", ["dense", "dead channels", "repeated rows", "all dead"])
@pytest.mark.parametrize("steps", ["", "m", "g", "gm", "mg", "mgm", "mggmm", "gmgm", "mgmg", "mgmgm", "mgmgmgm"])
def test_a_balls_radii_are_the_column_norms_of_each_nodes_matrix(steps, gates, monkeypatch):
    monkeypatch.setattr(gated_norms, "_BLOCK", 1)
    draw, nodes, inputs = drawing(), 11, 9 if len(steps) % 2 else 2
    size = draw(nodes).abs()
    ball, matrices = Ball(size, None, inputs), torch.eye(inputs, dtype=torch.float64).repeat(nodes, 1, 1)
    for at, step in enumerate(steps):
        if step == "m":
            matrix = draw(ball.width, 4 + at % 3)
            ball, matrices = ball.times(matrix), matrices @ matrix
            continue
        gate = draw(nodes, ball.width)
        if gates == "dead channels":
            gate = gate.index_fill(1, torch.tensor([1]), 0) * (draw(gate.shape) > -0.5)
        if gates == "repeated rows":
            # Nodes that share one gate need not share the next.
            gate = gate[torch.arange(nodes) % (2 + at // 2)]
        gate = gate * (gates != "all dead")
        ball, matrices = ball.gated(gate), matrices * gate[:, None]
    assert_same(ball.radius, size[:, None] * matrices.norm(dim=1))


def test_a_dead_channel_keeps_the_gradients_of_a_balls_radii():
    draw = drawing()
    gate = draw(3, 4).index_fill(1, torch.tensor([2]), 0)

    def radius(left, gate, right):
        return Ball(torch.ones(3, dtype=torch.float64), left, 4).gated(gate).times(right).radius

    for learnt in (gate, gate.clone().requires_grad_()):
        assert torch.autograd.gradcheck(radius, (draw(5, 4).requires_grad_(), learnt, draw(4, 2).requires_grad_()))


def path(nodes):
    edges = undirected((node, node + 1) for node in range(nodes - 1))
    return Data(x=drawing()(nodes, 3), edge_index=edges, y=torch.tensor([0]))


@pytest.mark.parametrize("blackbox", [False, True])
def test_the_size_limit_is_for_one_graph_and_leaves_the_sample_as_it_was(blackbox, monkeypatch):
    # A path of 34 nodes has 66 edges, and a narrow model counts as 16 wide.
    monkeypatch.setattr(replica, "MAX_GRAPH_NUMBERS", 16 * 100)
    model, threat = build("gcn"), Threat(0.01)
    hook = BoundHook(model, threat, attacks=[], effort="fast", blackbox=blackbox)
    large = Batch.from_data_list([path(2), path(2), path(2), path(35)])
    hook.update(Batch.from_data_list([path(34)] * 3))
    for job in (hook.update, hook, hook.certified_radius, partial(attack, model, threat=threat)):
        with pytest.raises(InvalidGraphError, match="graph 3 of this batch has more than 100 nodes and edges"):
            job(large)
    with pytest.raises(InvalidGraphError, match="more than 100 nodes and edges"):
        BoundHook(model, threat, example=path(35), blackbox=blackbox)
    assert hook.compute().num_graphs == 3


def test_rows_that_share_a_key_stay_apart_and_the_others_are_still_merged():
    values = torch.tensor([[1e20, 1.0], [1e20, 2.0], [3.0, 4.0], [3.0, 4.0]], dtype=torch.float64)
    distinct, position = distinct_rows(values)
    assert torch.equal(distinct[position], values) and len(distinct) == 3
