"""One contract, run over a model for every rule."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch

from pyg_bound import Effort, Limits, Threat
from pyg_bound.bounds import Extent
from pyg_bound.lowering.registry import LAYERS
from pyg_bound.program.norms import Drift, obstacle
from pyg_bound.program.program import spectral_norm
from pyg_bound.verification import quick_bounds, tighten
from tests.support.graphs import SEEDS, build, case, logits, margin, pgd
from tests.support.zoo import ZOO

every_model = pytest.mark.parametrize("name", ZOO)


def test_the_zoo_has_every_registered_layer():
    used = {type(module).__name__ for name in ZOO for module in build(name).modules()}
    registered = {kind.__name__ for kind in LAYERS if kind.__module__.startswith("torch")}
    # These need edge attributes or integer features, and are tested with those.
    assert registered - used == {"GINEConv", "Embedding"}


@every_model
@given(seed=SEEDS)
def test_the_program_equals_the_model(name, seed):
    model, program, listed, graphs = case(name, seed, (1, 2, 6, 9), simple=False)
    batch = Batch.from_data_list(listed)
    found, expected = program.logits(graphs), logits(model, batch)
    assert torch.allclose(found - found[:, :1], expected - expected[:, :1], atol=1e-9, rtol=1e-9)
    assert torch.allclose(quick_bounds(program, graphs, 0.0).amin(1), margin(model, batch), atol=1e-9, rtol=1e-9)


@every_model
@given(seed=SEEDS, eps=st.sampled_from([0.01, 0.1, 0.3, 1.5]))
def test_pgd_never_beats_the_certified_margin(name, seed, eps):
    model, program, listed, graphs = case(name, seed, (1, 1, 2, 3, 5, 8), simple=seed % 2)
    reached = pgd(model, Batch.from_data_list(listed), eps, steps=15)
    with torch.no_grad():
        quick = quick_bounds(program, graphs, eps).amin(1)
        tight = tighten(program, graphs, eps, quick, torch.inf, Effort(4000, 6, 0))
    assert (quick <= tight).all()
    assert (tight <= reached + 1e-9).all()


@every_model
@given(seed=SEEDS, radius=st.sampled_from([0.01, 0.5]))
def test_no_change_of_the_weights_exceeds_the_drift(name, seed, radius):
    _, program, _, graphs = case(name, seed, (1, 2, 6))
    if obstacle(program):
        assert name == "edge-values"
        return
    drift = Drift(program, Extent.of(graphs, graphs.y * 0, program).population(Limits(), Threat()))
    generator = torch.Generator().manual_seed(seed)
    # One block alone is where a missing term would show.
    for moved in (drift.names, drift.names[seed % len(drift.names) :][:1]):
        allowed = drift(torch.tensor([[radius * (block in moved)] for block in drift.names], dtype=torch.float64))
        steps = {block: torch.randn(program.weights[block].shape, generator=generator).double() for block in moved}
        clean = program.values(graphs)[-1]
        for _ in range(4):
            steps = {block: (radius * step / spectral_norm(step)).requires_grad_() for block, step in steps.items()}
            shifted = program.with_weights({block: program.weights[block] + step for block, step in steps.items()})
            change = (shifted.values(graphs)[-1] - clean).norm(dim=1).max()
            assert change <= allowed * (1 + 1e-9)
            gradients = torch.autograd.grad(change, list(steps.values()))
            steps = {
                block: step.detach() + 2 * radius * gradient / (gradient.norm() + 1e-30)
                for (block, step), gradient in zip(steps.items(), gradients, strict=True)
            }
