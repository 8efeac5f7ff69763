"""The published formulas, transcribed without logarithms or any of the package's code."""

import math

import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn

from pyg_bound import BoundHook, Threat
from pyg_bound.models import GCN, MPGNN
from tests.support.graphs import labelled_by, random_graph
from tests.support.zoo import Net

KAPPA = 1 + 2 * math.log(2) + math.sqrt(4 * math.log(2))
EPS, DELTA, K, M = 0.01, 0.1, 3, 20


def run(model, **settings):
    batch = labelled_by(model.double().eval(), [random_graph(2 + seed % 5, seed) for seed in range(M)])
    hook = BoundHook(model, Threat(EPS), delta=DELTA, attacks=[], **settings)
    hook.update(batch)
    return hook.compute(), batch.x.norm(dim=1).max().item() + EPS


def check(report, d, h, j2w2, isotropic_j2w2, cover, form, gamma=None):
    margins = report.certified_margin.numpy()
    gamma = gamma or 2 ** math.floor(math.log2(np.median(margins[margins > 0])))
    divergences = {
        "paper": 8 * (math.e**4 + 1) * KAPPA * d**2 * K * j2w2 / gamma**2,
        "isotropic": 16 * math.e**6 * d**2 * h * math.log(4 * d * h) * isotropic_j2w2 / gamma**2,
    }
    for name, kl in divergences.items():
        raw = np.mean(margins <= gamma) + math.sqrt((2 * kl + math.log(8 * M * cover / DELTA)) / (2 * (M - 1)))
        bound = report.bounds[name]
        assert bound.raw == pytest.approx(raw, rel=1e-9)
        assert (bound.value, bound.proved, bound.terms["form"]) == (1.0, False, form)


def norms(model):
    blocks = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    return {name: np.linalg.norm(np.atleast_2d(b), 2) for name, b in blocks.items()}, sum(
        (b**2).sum() for b in blocks.values()
    )


@pytest.mark.parametrize("depth", [2, 3, 5])
@pytest.mark.parametrize(
    ("scale", "lipschitz", "tied"), [(3, 1, False), (0.3, 1, False), (3, 1, True), (0.3, 2, False)]
)
def test_theorem_1(depth, scale, lipschitz, tied):
    torch.manual_seed(depth)
    model = MPGNN(3, 5, K, depth, phi=nn.LeakyReLU(2.0) if lipschitz == 2 else "relu", psi="tanh", tied=tied).double()
    for weight in model.parameters():
        weight.data *= scale
    report, radius = run(model)
    spectral, squares = norms(model)
    m1 = max([1, *(value for name, value in spectral.items() if name.startswith("U"))])
    m2 = max([1, *(value for name, value in spectral.items() if not name.startswith("U"))])
    tau = lipschitz**3 * m2
    assert (tau == 1) == (scale < 1 and lipschitz == 1)
    if tau == 1:
        s, cover = (depth - 1) * math.sqrt(lipschitz * m1 * m2) ** 2, 3 * M**0.25
    else:
        beta = (lipschitz * m1 * m2 * (tau ** (depth - 1) - 1) / (tau - 1)) ** (1 / depth)
        s, cover = beta**depth, (depth + 1) * M ** (1 / (2 * depth))
    earlier = max(min(spectral.values()) ** -depth, s)
    check(report, 2 * depth - 1, 5, (radius * s) ** 2 * squares, (radius * earlier) ** 2 * squares, cover, "mpgnn")


@pytest.mark.parametrize(("depth", "gamma"), [(2, None), (4, 0.003)])
def test_corollary_1(depth, gamma):
    torch.manual_seed(0)
    model = GCN(3, 7, K, depth)
    report, radius = run(model, gamma=gamma)
    spectral, _ = norms(model)
    ranks = sum((weight**2).sum().item() / spectral[name] ** 2 for name, weight in model.named_parameters())
    term = radius**2 * math.prod(spectral.values()) ** 2 * ranks
    check(report, depth, 7, term, term, depth * M ** (1 / (2 * depth)), "gcn", gamma)


def test_the_extended_form():
    torch.manual_seed(0)
    model = Net([gnn.GCNConv(3, 6), gnn.GCNConv(6, 6)], K)
    for conv in model.convs:
        nn.init.normal_(conv.bias)
    report, radius = run(model)
    a, squares = norms(model)
    w1, b1, w2, b2, w3 = (
        a[key] for key in (*(f"convs.{i}.{k}" for i in (0, 1) for k in ("lin.weight", "bias")), "head.weight")
    )
    first = w1 * radius + b1
    j = max(radius * w2 * w3, w2 * w3, first * w3, w3, w2 * first + b2, 1)
    check(report, 6, 6, j**2 * squares, j**2 * squares, 7 * M ** (1 / 12), "extended")


def test_a_deep_model_does_not_overflow():
    torch.manual_seed(0)
    model = MPGNN(3, 4, K, 20, phi="tanh").double()
    for conv in model.W:
        conv.lin.weight.data *= 1e20
    model.readout.weight.data *= 1e20
    batch = labelled_by(model, [random_graph(3, seed) for seed in range(4)])
    hook = BoundHook(model, Threat(), gamma=1.0)
    hook.update(batch)
    paper = hook.compute().bounds["paper"]
    assert paper.raw == math.inf
    assert 350 < paper.terms["log10_raw"] < 450
