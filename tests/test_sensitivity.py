"""Lemmas 1 to 3 against the paper's formulas, written out densely."""

import copy
import math
from functools import reduce

import matplotlib
import pytest
import torch
from torch.distributions import MultivariateNormal, kl_divergence
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_dense_adj

from pyg_bound import BoundHook, InvalidGraphError, Limits, Threat, UnsupportedModelError
from pyg_bound.models import MPGNN
from pyg_bound.sensitivity import LowRank
from tests.support.graphs import build, logits, random_graph, undirected
from tests.support.zoo import ZOO

matplotlib.use("Agg")
KAPPA = 1 + 2 * math.log(2) + math.sqrt(4 * math.log(2))
GRAPH = random_graph(6, seed=1)
EPS, GAMMA, B = 0.1, 0.5, float(GRAPH.x.norm(dim=1).max())


def analyse(model, graph=GRAPH, gamma=GAMMA, **options):
    return BoundHook(model, Threat(EPS), **options).sensitivity(graph, gamma)


def spectral(matrix):
    return float(torch.linalg.matrix_norm(matrix.detach(), 2))


def kronecker_jacobians(model):
    """(15) to (18) for φ = relu and ρ = ψ = tanh: one entry per use of a block."""
    x, n, depth = GRAPH.x, GRAPH.num_nodes, model.num_layers
    adjacency = to_dense_adj(GRAPH.edge_index, max_num_nodes=n)[0].double() + torch.eye(n)
    p = adjacency / (adjacency.sum(0)[:, None] * adjacency.sum(0)).sqrt()
    width = model.readout.in_features

    def kron(first, second):
        return torch.kron(first.contiguous(), second.contiguous())

    def diagonal(slopes):
        return slopes.T.flatten().double().diag()

    h, eye, steps, uses = x.new_zeros(n, width), torch.eye(width).double(), [], []
    for layer in range(depth - 1):
        u, w = layer % len(model.U), (layer - 1) % len(model.W)
        weight = model.W[w].lin.weight.T
        f = p @ h.tanh() @ weight
        e = x @ model.U[u].weight.T + f.tanh()
        phi, rho, psi = diagonal(e > 0), diagonal(1 - f.tanh() ** 2), diagonal(1 - h.tanh() ** 2)
        steps.append(phi @ rho @ kron(weight.T, p) @ psi)
        uses.append((layer, f"U.{u}.weight", phi @ kron(eye, x)))
        uses.append((layer, f"W.{w}.lin.weight", phi @ rho @ kron(eye, p @ h.tanh())))
        h = e.relu()
    readout = kron(model.readout.weight, x.new_ones(1, n)) / n
    found = [(name, reduce(torch.matmul, steps[:layer:-1], readout) @ local) for layer, name, local in uses]
    return [*found, ("readout.weight", kron(torch.eye(3).double(), h.mean(0, keepdim=True)))]


@pytest.mark.parametrize("tied", [False, True])
def test_jacobians_equal_the_kronecker_formulas(tied):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = MPGNN(3, 5, 3, 4, rho="tanh", psi="tanh", tied=tied).double().requires_grad_(False)
    result, uses = analyse(model), kronecker_jacobians(model)
    assert set(result.blocks) == {name for name, _ in uses}
    for name, block in result.blocks.items():
        # A stored weight is the paper's transposed, so its rows are the columns that vec stacks.
        expected = sum(jacobian for used, jacobian in uses if used == name)
        assert expected.abs().max() > 0
        torch.testing.assert_close(block.jacobian, expected)
        torch.testing.assert_close(block.singular_values, torch.linalg.svdvals(expected))
        torch.testing.assert_close((expected @ block.directions).norm(dim=0), block.singular_values)


@pytest.mark.parametrize("name", ZOO)
def test_jacobians_equal_autograd_on_the_model_and_obey_the_recursion(name):
    model = build(name)
    result = analyse(model)
    out = logits(model, Batch.from_data_list([GRAPH]))[0]
    shared = {path: value for path, value in model.named_parameters() if path in result.blocks}
    assert shared
    for path, value in shared.items():
        rows = [torch.autograd.grad(each, value, retain_graph=True)[0].flatten() for each in out - out[0]]
        jacobian = result.blocks[path].jacobian
        torch.testing.assert_close(jacobian - jacobian[0], torch.stack(rows))
    assert (result.envelope is None) == (name == "edge-values")
    assert not any(row["measured"] > row["recursion"] * (1 + 1e-9) for row in result.rows())
    assert not result.exceeded


def test_matrices_covariance_and_kl_equal_dense_algebra():
    model = build("mpgnn")
    result, d = analyse(model), 7
    m1 = max(1, *(spectral(layer.weight) for layer in model.U))
    m2 = max(1, spectral(model.readout.weight), *(spectral(layer.lin.weight) for layer in model.W))
    s = m1 * m2 * (m2**3 - 1) / (m2 - 1)
    variance = GAMMA**2 / (16 * math.e**2 * KAPPA * d**2 * 3 * ((B + EPS) * s) ** 2)
    eta2 = 16 * KAPPA * sum(float(value.detach().square().sum()) for value in model.parameters()) / GAMMA**2
    assert result.envelope.clean == pytest.approx(B * s)
    assert result.posterior.sigma**2 == pytest.approx(variance, rel=1e-9, abs=0)
    for name, block in result.blocks.items():
        v = torch.linalg.svd(block.jacobian).Vh[:3].T
        eye, attacked = torch.eye(len(v)).double(), math.sqrt(d) * (B + EPS) * s * v @ v.T
        torch.testing.assert_close(result.matrices()[name].dense(), math.sqrt(d) * B * s * v @ v.T)
        torch.testing.assert_close(result.matrices(attacked=True)[name].dense(), attacked)
        r = torch.linalg.inv(eye + eta2 * attacked.T @ attacked)
        torch.testing.assert_close(result.posterior.covariance[name].dense() / variance, r, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["mpgnn", "paper-gcn", "gin-eps"])
def test_kl_and_samples_follow_the_covariance(name):
    # At this γ the narrowing is mild, so it shows in samples and is not lost beside ‖w‖²/2σ².
    model = build(name)
    envelope = analyse(model).envelope
    gamma = 4 * envelope.attacked * math.sqrt(envelope.squared_weights * envelope.blocks)
    posterior = analyse(model, gamma=gamma).posterior
    draws, total = posterior.sample(20_000), 0.0
    for path, mean in posterior.mean.items():
        covariance, std = posterior.covariance[path].dense(), posterior.prior_std[path]
        prior = MultivariateNormal(0 * mean.flatten(), std**2 * torch.eye(mean.numel()).double())
        total += float(kl_divergence(MultivariateNormal(mean.flatten(), covariance), prior))
        moves = (draws[path] - mean).reshape(20_000, -1) / std
        torch.testing.assert_close(moves.T @ moves / len(moves), covariance / std**2, atol=0.05, rtol=0)
        assert posterior.covariance[path].inside == pytest.approx(std**2 / (1 + KAPPA))
    assert posterior.kl == pytest.approx(total)


def test_rescaling_a_gcn_changes_neither_kl_nor_slack():
    model = build("paper-gcn")
    other = copy.deepcopy(model).requires_grad_(False)
    other.W[0].lin.weight.mul_(1000)
    other.readout.weight.div_(1000)
    first, second = analyse(model), analyse(other)
    assert second.envelope.form == "gcn" and "rescal" in str(second)
    assert second.blocks["readout.weight"].norm > second.envelope.clean and not second.exceeded
    assert second.posterior.kl == pytest.approx(first.posterior.kl)
    for name, block in second.blocks.items():
        assert block.norm / block.envelope == pytest.approx(first.blocks[name].norm / first.blocks[name].envelope)
        assert second.matrices()[name].inside == pytest.approx(math.sqrt(3) * block.envelope)


def test_a_tied_block_above_the_envelope_is_named():
    model = MPGNN(1, 1, 2, 6, tied=True).double().requires_grad_(False)
    for value in (model.U[0].weight, model.W[0].lin.weight):
        value.fill_(1)
    model.readout.weight.copy_(torch.tensor([[1.0], [0.0]]))
    result = analyse(model, Data(x=torch.ones(2, 1), edge_index=undirected([(0, 1)])))
    assert result.exceeded == ["W.0.lin.weight"]
    assert result.to_frame().loc["W.0.lin.weight", ["measured", "envelope"]].tolist() == pytest.approx([10, 5])
    assert "Lemma 2 fails" in str(result) and "tied" in str(result)
    assert "above the envelope" in [text.get_text() for text in result.plot().legends[0].get_texts()]


def test_table_and_plot_point_at_the_heavy_block():
    model = build("gcn").requires_grad_(False)
    model.convs[1].lin.weight.mul_(30)
    result = analyse(model)
    shares = result.to_frame()["kl_share"]
    assert shares.idxmax() == "convs.1.lin.weight" and shares.sum() == pytest.approx(1)
    assert "convs.1.lin.weight holds" in str(result)
    assert [bar.get_width() for bar in result.plot().axes[1].patches] == pytest.approx((100 * shares).tolist())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_seeds_and_untouched_state(mode):
    model, state = build("gat").float().train(), torch.get_rng_state()
    expected = analyse(model).posterior.sample()
    with mode():
        result = analyse(model, GRAPH.clone())
        first, second = result.posterior.sample(), result.posterior.sample()
        assert 0 < (result.logits(first) - result.logits()).abs().max() < GAMMA / 4
    torch.testing.assert_close(first, expected, atol=0, rtol=0)
    assert not torch.equal(first["head.weight"], second["head.weight"])
    assert torch.equal(state, torch.get_rng_state())
    assert model.training and all(value.grad is None for value in model.parameters())


def test_gamma_and_limits_come_from_the_hook():
    hook = BoundHook(build("mpgnn"), Threat(), gamma=0.3, limits=Limits(feature_norm=2 * B))
    assert (hook.sensitivity(GRAPH).gamma, hook.sensitivity(GRAPH, 2).gamma) == (0.3, 2)
    free = analyse(build("mpgnn"), gamma=None)
    assert hook.sensitivity(GRAPH).envelope.clean == pytest.approx(2 * free.envelope.clean)
    assert free.gamma <= -free.logits().topk(2).values.diff() < 2 * free.gamma


@pytest.mark.parametrize(
    ("name", "graph", "reason"),
    [
        ("edge-values", GRAPH, "each edge"),
        ("gcn", Data(x=GRAPH.x, edge_index=torch.tensor([[0], [1]])), "directed"),
        ("paper-gcn", Data(x=0 * GRAPH.x, edge_index=GRAPH.edge_index), "zero"),
    ],
)
def test_without_an_envelope_the_jacobians_remain(name, graph, reason):
    result = BoundHook(build(name), Threat()).sensitivity(graph)
    assert result.envelope is None and reason in str(result)
    assert result.to_frame()["measured"].notna().all() and result.to_frame()["envelope"].isna().all()
    with pytest.raises(ValueError, match=reason):
        result.posterior.sample()


def test_bad_input_is_named():
    model = build("gcn")
    with pytest.raises(UnsupportedModelError, match="black box"):
        analyse(model, blackbox=True)
    with pytest.raises(InvalidGraphError, match="one graph"):
        analyse(model, Batch.from_data_list([GRAPH, GRAPH]))
    with pytest.raises(ValueError, match="gamma"):
        analyse(model, gamma=0)
    with pytest.raises(ValueError, match="shape"):
        analyse(model).logits(analyse(model).posterior.sample(2))
    with pytest.raises(ValueError, match="4096"):
        LowRank(torch.zeros(5000, 2), 1.0).dense()
