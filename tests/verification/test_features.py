import pytest
import torch
import torch_geometric.nn as gnn
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch_geometric.data import Batch, Data

from pyg_bound import BoundHook, Effort, Threat
from pyg_bound.models import Certifiable
from pyg_bound.verification import quick_bounds, tighten
from pyg_bound.verification.features import ignores_noise, radii
from pyg_bound.verification.relaxation import Relaxation
from pyg_bound.verification.substitution import back_substitute
from tests.support.graphs import SEEDS, case, labelled_by, margin, pgd, random_graph, undirected
from tests.support.zoo import ZOO, Custom

NO_EDGES = torch.zeros(2, 0, dtype=torch.long)


@pytest.mark.parametrize("effort", ["fast", "default", "thorough"])
def test_the_first_layers_gap_reaches_the_second(effort):
    def step(m, d):
        return 0.1 - gnn.global_mean_pool((d.x.relu() - 0.8).relu(), d.batch)

    graph = Data(x=torch.zeros(1, 1), edge_index=NO_EDGES, y=torch.tensor([1]))
    out = BoundHook(Custom(step), Threat(1.0), attacks=[], effort=effort)(graph)
    assert out.certified_margin.item() == pytest.approx(-0.1)


@pytest.mark.parametrize("name", ZOO)
@settings(max_examples=2)
@given(seed=SEEDS, eps=st.sampled_from([0.05, 0.5]), refined=st.booleans())
def test_every_value_stays_in_its_range(name, seed, eps, refined):
    _, program, _, graphs = case(name, seed, (1, 2, 5), simple=False)
    refine = (lambda *args: back_substitute(*args, cone_rows=10**6)) if refined else None
    relaxation = Relaxation(program, graphs, radii(eps, program, graphs), refine)
    copies = graphs.select(graphs.indices.repeat(200))
    noise = torch.randn(copies.x.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    # Half of the copies move all their nodes alike, which is what pushes sums furthest.
    noise[: len(noise) // 2] = noise[copies.ptr[copies.batch]][: len(noise) // 2]
    moved = copies.with_x(copies.x + eps * nn.functional.normalize(noise))
    for index, value in enumerate(program.values(moved)):
        if program.levels[index] in ("node", "graph"):
            span, value = relaxation.span(index), value.view(200, *relaxation.centres[index].shape)
            assert ((span.lower - 1e-9 <= value) & (value <= span.upper + 1e-9)).all(), program.ops[index]


@settings(max_examples=12)
@given(seed=SEEDS, leak=st.sampled_from([0.0, 0.0, -1.0, 2.0]))
def test_the_tuned_bound_holds_on_a_dense_grid_of_a_disc(seed, leak):
    """In two dimensions the true minimum can be had by brute force, and the bound comes close to it."""
    torch.manual_seed(seed)
    mlp = nn.Sequential(nn.Linear(2, 8), nn.LeakyReLU(leak), nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 1)).double()
    model = Custom(lambda m, d: gnn.global_add_pool(m.mlp(d.x), d.batch), mlp=mlp)
    graph = Data(x=torch.zeros(1, 2, dtype=torch.float64), edge_index=NO_EDGES, y=torch.tensor([1]))
    subject, graphs = BoundHook(model, Threat(1.0)).read(graph)
    polar = torch.cartesian_prod(torch.linspace(0, 1, 60), torch.linspace(0, 2 * torch.pi, 720)).double()
    with torch.no_grad():
        least = mlp(torch.view_as_real(torch.polar(*polar.T))).min()
        quick = quick_bounds(subject.program, graphs, 1.0).amin(1)
        assert quick <= tighten(subject.program, graphs, 1.0, quick, torch.inf, Effort(4000, 25, 0)) <= least + 1e-9


def test_tuning_beats_the_best_that_chords_can_do():
    """Chords give −√2 − 1/2 at best here, and the true minimum is −√2 · 1.25."""

    def step(m, d):
        return -gnn.global_add_pool(d.x.relu() + d.x / 4, d.batch).sum(1)

    graph = Data(x=torch.zeros(1, 2), edge_index=NO_EDGES, y=torch.tensor([1]))
    subject, graphs = BoundHook(Custom(step), Threat(1.0)).read(graph)
    quick = quick_bounds(subject.program, graphs, 1.0).amin(1)
    tuned = tighten(subject.program, graphs, 1.0, quick, torch.inf, Effort.resolve("thorough"))
    assert quick.item() == pytest.approx(-0.75 * 2**0.5 - 1)
    assert quick + 0.1 < tuned <= -1.25 * 2**0.5


def test_a_linear_model_is_verified_exactly():
    torch.manual_seed(0)
    model = Custom(lambda m, d: gnn.global_mean_pool(m.conv(d.x, d.edge_index), d.batch), conv=gnn.GCNConv(3, 2))
    batch = labelled_by(model.double(), [random_graph(size, size) for size in (1, 4, 7)])
    out = BoundHook(model, Threat(0.01), effort="fast")(batch)
    assert torch.allclose(out.certified_margin, pgd(model, batch, 0.01), atol=1e-9)


@pytest.mark.parametrize("threat", [Threat(0.02), Threat(0.02, 1)])
def test_squeezing_makes_eps_harmless_only_on_binary_features(threat):
    torch.manual_seed(0)
    model = Certifiable(3, 2, width=4, depth=2, head_width=4, slack=0.03).double().eval()
    edges = undirected([(0, 1), (1, 2)])
    binary = torch.eye(3, dtype=torch.float64)
    batch = labelled_by(model, [Data(x=binary, edge_index=edges), Data(x=binary * 0.98, edge_index=edges)])
    hook = BoundHook(model, threat)
    assert ignores_noise(hook.read(batch)[0].program, hook.read(batch)[1], 0.02).tolist() == [True, False]
    certified = hook(batch).certified_margin
    assert (certified <= pgd(model, batch, 0.02) + 1e-12).all()
    if not threat.flips:
        assert certified[0].item() == pytest.approx(margin(model, Batch.from_data_list(batch[:1])).item(), abs=1e-12)


def test_an_exact_tie_is_not_certified_by_rounding():
    model = Custom(lambda m, d: gnn.global_mean_pool(m.conv(d.x, d.edge_index), d.batch), conv=gnn.GCNConv(1, 1))
    model.conv.lin.weight.data.fill_(1), model.conv.bias.data.fill_(-1)
    graph = Data(x=torch.ones(2, 1), edge_index=undirected([(0, 1)]), y=torch.tensor([0]))
    assert BoundHook(model, Threat())(graph).certified_margin <= 0


def test_a_range_that_overflows_proves_nothing():
    model = Custom(lambda m, d: 1 - gnn.global_mean_pool(d.x.relu(), d.batch))
    graph = Data(x=torch.zeros(1, 1), edge_index=NO_EDGES, y=torch.tensor([1]))
    assert BoundHook(model, Threat(1e308), attacks=[])(graph).certified_margin <= 0


def test_the_maximum_of_tied_nodes_can_part_from_their_mean():
    model = Custom(lambda m, d: 2 + gnn.global_mean_pool(d.x, d.batch) - gnn.global_max_pool(d.x, d.batch))
    graph = Data(x=torch.zeros(2, 1), edge_index=NO_EDGES, y=torch.tensor([1]))
    assert BoundHook(model, Threat(1.0), attacks=[])(graph).certified_margin.item() == pytest.approx(1)
