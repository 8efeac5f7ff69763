import copy
import math
from dataclasses import replace

import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv, SimpleConv, global_add_pool

from pyg_bound import BoundHook, Threat
from pyg_bound.defenses import (
    DEFENSES,
    AdversarialLoss,
    CertifiedLoss,
    DropEdgeLoss,
    Loss,
    SpectralLoss,
    defend,
    load_weights,
    save_weights,
)
from pyg_bound.defenses.preprocessing import JaccardFiltered, LowRank
from pyg_bound.defenses.self_certified import SelfCertified
from pyg_bound.defenses.voting import VotingClassifier
from pyg_bound.intake import read_graphs
from tests.support.graphs import build, labelled_by, margin, pgd, random_graph, rewirings, undirected
from tests.support.zoo import Custom, Net

THREATS = [Threat(0.05), Threat(flips=1), Threat(0.05, 2), Threat(0.05, "any")]


def paths(count, sizes=(3, 4), by_size=False):
    """The class is the most common node type or, with ``by_size``, the size, and then mostly 0."""
    graphs = []
    for index in range(count):
        label = int(index % 5 == 0) if by_size else index % 2
        size = sizes[label if by_size else index // 2 % 2]
        x = torch.eye(3)[[0] * size if by_size else [2] + [label] * (size - 1)]
        graphs.append(Data(x=x, edge_index=undirected((i, i + 1) for i in range(size - 1)), y=torch.tensor([label])))
    return graphs


def report_on(model, threat, graphs, **settings):
    hook = BoundHook(model, threat, **settings)
    hook.update(Batch.from_data_list(graphs))
    return hook.compute()


def true_margins(model, graphs, threat):
    """From above: every structure, and PGD on each."""
    model = copy.deepcopy(model).double()
    versions = [rewirings(g.clone().apply(torch.Tensor.double, "x"), threat.budget(g.num_nodes, 0)) for g in graphs]
    return torch.stack([pgd(model, each, threat.eps, steps=2, restarts=1).min() for each in versions])


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("name", DEFENSES)
def test_every_defense_learns_and_its_certificate_holds(name, threat):
    graphs, state = paths(16), torch.get_rng_state()
    model = defend(DEFENSES[name](epochs=12, learning_rate=0.05), graphs, threat)
    assert torch.equal(state, torch.get_rng_state())
    report = report_on(model, threat, graphs[:4], attacks=[])
    assert report.clean_error <= (0.5 if name in ("majority", "self-certified") else 0)
    if name == "majority":
        assert report.verified_error == 0.5
    else:
        assert (report.certified_margin <= true_margins(model, graphs[:4], threat) + 1e-9).all()


@pytest.mark.parametrize("name", sorted(set(DEFENSES) - {"majority"}))
def test_a_users_model_is_copied_and_training_repeats(name):
    model = Net([GCNConv(3, 6)], 2)
    before = copy.deepcopy(model.state_dict())
    first, second = (defend(DEFENSES[name](epochs=2), paths(8), Threat(0.1, 1), model, seed=3) for _ in range(2))
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert all(torch.equal(value, second.state_dict()[key]) for key, value in first.state_dict().items())
    assert not torch.equal(next(first.parameters()), next(model.parameters()))
    assert not first.training


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("name", ["gcn", "sequential", "binary-probability", "residual"])
def test_the_losses_work_in_a_users_loop_and_are_ordered(name, threat):
    model, batch = build(name, classes=2).float(), Batch.from_data_list(paths(8))
    losses = [Loss(model), AdversarialLoss(model, threat, clean_share=0), CertifiedLoss(model, threat, clean_share=0)]
    clean, attacked, certified = (loss(batch) for loss in losses)
    assert clean.item() == pytest.approx(torch.nn.functional.softplus(-margin(model, batch)).mean().item(), rel=1e-4)
    assert clean < attacked <= certified + 1e-5
    for loss in (losses[2], SpectralLoss(model, threat, 100)):
        start, optimiser = loss(batch).item(), torch.optim.Adam(model.parameters(), 0.003)
        for _ in range(4):
            optimiser.zero_grad()
            loss(batch).backward()
            optimiser.step()
        assert loss(batch) < start


def test_dropedge_drops_both_directions_together():
    model, seen = Net([GCNConv(3, 6)], 2), []
    model.convs[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    DropEdgeLoss(model, 0.5)(Batch.from_data_list(paths(40)))
    edges = set(map(tuple, seen[-1].T.tolist()))
    assert edges == {(j, i) for i, j in edges}
    assert 60 < len(edges) < 140


def test_certified_training_counts_nodes_and_does_not_collapse():
    graphs, threat = paths(100, (4, 9), by_size=True), Threat(0.02)
    assert report_on(defend("certified", graphs, threat), threat, graphs).verified_error == 0


def test_the_spectral_penalty_lowers_the_bound():
    graphs, threat = paths(60), Threat(0.02)
    models = [
        defend(DEFENSES["spectral"](weight=weight, epochs=60, learning_rate=0.05), graphs, threat)
        for weight in (0, 0.3)
    ]
    plain, penalised = (report_on(model, threat, graphs).bounds["spectral"].terms["nats"] for model in models)
    assert penalised < plain


@pytest.mark.parametrize(("flips", "eps"), [(1, 0.0), (2, 0.0), (1, 0.1), (0, 0.3)])
@pytest.mark.parametrize(
    "wrap", [lambda base: VotingClassifier(base, 5), JaccardFiltered, lambda base: LowRank(base, 2)]
)
def test_own_proofs_hold_on_random_models(wrap, flips, eps):
    threat, certified = Threat(eps, flips), []
    for seed in range(4):
        model = wrap(build(("gcn-unnormalised", "sage")[seed % 2], seed=seed))
        graphs = labelled_by(model, [random_graph(5, seed + 9 * k, discrete=k % 2) for k in range(4)]).to_data_list()
        certified.append(report_on(model, threat, graphs, attacks=[]).certified_margin)
        assert (certified[-1] <= true_margins(model, graphs, threat) + 1e-9).all()
    assert (torch.cat(certified) > 0).any()


def test_each_edge_has_one_vote_wherever_its_graph_is_in_the_batch():
    model, graph = VotingClassifier(build("gcn"), 3), random_graph(12, 4)
    graphs = read_graphs(Batch.from_data_list([random_graph(5, 1), graph]), Threat())
    homes = [model.subgraph(graphs, torch.tensor([0, k])).select(torch.tensor([1])) for k in range(3)]
    assert torch.equal(
        torch.cat([home.edge_keys for home in homes]).sort().values, read_graphs(graph, Threat()).edge_keys
    )
    for k, home in enumerate(homes):
        assert home.is_simple
        assert torch.equal(home.edge_keys, model.subgraph(read_graphs(graph, Threat()), torch.tensor([k])).edge_keys)


def test_jaccard_keeps_like_and_featureless_ends():
    x = torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 0], [0, 0], [1, 1]])
    graphs = read_graphs(Data(x=x, edge_index=undirected([(0, 1), (1, 2), (2, 3), (3, 4), (2, 5)])), Threat())
    kept = JaccardFiltered(build("gcn")).preprocess(graphs).edge_index
    assert {tuple(sorted(edge)) for edge in kept.T.tolist()} == {(0, 1), (3, 4), (2, 5)}


@pytest.mark.parametrize("covariance", ["learned", "jacobian"])
def test_a_self_certificate_holds_only_for_its_own_weights_graphs_and_threat(covariance, tmp_path):
    graphs, threat = paths(200), Threat(0.05)
    recipe = SelfCertified(epochs=40, learning_rate=0.1, draws=3, covariance=covariance)
    save_weights(defend(recipe, graphs, threat), tmp_path / "weights")
    model = load_weights(defend(recipe, graphs, threat, train=False, seed=1), tmp_path / "weights")
    report = report_on(model, threat, graphs[::-1], candidates=2)
    bound, draw = report.bounds["self-certified"], model.self_certificate
    assert bound.terms["nats"] == pytest.approx(draw.log_ratio + math.log(2 * 200**0.5 * 3 * 16 * 3 / 0.025))
    assert report.bound == bound.value < 0.4
    assert "self-certified" not in report_on(model, threat, graphs[1:]).bounds
    assert "self-certified" not in report_on(model, replace(threat, eps=0.04), graphs).bounds
    with pytest.raises(ValueError, match="very graphs"):
        report_on(model, threat, graphs, held_out=True)
    next(model.parameters()).data += 1e-3
    assert "self-certified" not in report_on(model, threat, graphs).bounds


def test_self_certification_forgets_what_the_model_had_learnt():
    models = [build("gcn", classes=2, seed=seed).float() for seed in (0, 1)]
    first, second = (defend(SelfCertified(epochs=1, draws=1), paths(8), Threat(0.1), model) for model in models)
    assert first.self_certificate == second.self_certificate
    with pytest.raises(ValueError, match=r"no reset_parameters\(\) sets square"):
        defend("self-certified", paths(8), Threat(0.1), build("residual").float())


@pytest.mark.parametrize("wrap", [lambda base: VotingClassifier(base, 3), JaccardFiltered])
def test_a_wrappers_proof_is_about_the_model_that_runs(wrap):
    """The wrapper does not pass the tiny weights on, so its proof must not lean on them."""

    def step(m, d):
        total = global_add_pool(m.conv(d.x, d.edge_index, d.edge_weight), d.batch)
        return torch.cat([0 * total + 1, total], 1)

    edges = undirected((i, j) for i in range(6) for j in range(i))
    graph = Data(x=torch.zeros(6, 1), edge_index=edges, edge_weight=torch.full((30,), 1e-3), y=torch.tensor([0]))
    report = report_on(wrap(Custom(step, conv=SimpleConv())), Threat(1.0), [graph], attacks=[])
    assert (report.clean_error, report.verified_error) == (0, 1)


def test_jaccard_proves_nothing_where_eps_could_bring_back_repeated_edges():
    base = Custom(lambda m, d: 3 - global_add_pool(m.conv(d.x, d.edge_index), d.batch).sum(1), conv=SimpleConv())
    graphs = [Data(x=torch.eye(2), edge_index=undirected([(0, 1)] * k), y=torch.tensor([1])) for k in (1, 3)]
    certified = report_on(JaccardFiltered(base), Threat(0.01), graphs, attacks=[]).certified_margin
    assert (certified > 0).tolist() == [True, False]
