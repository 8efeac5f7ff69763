import pytest
import torch
from torch.nn.functional import one_hot
from torch_geometric import EdgeIndex
from torch_geometric.utils import add_self_loops, is_undirected

from pyg_bound import InvalidGraphError
from pyg_bound.uncertainty import LinUProp, dirichlet_prior, dirichlet_widths
from tests.uncertainty.cases import LABELS, NODES, PATH, case, close, every_kind

MASK = torch.tensor([True, False, True, False])
UNIFORM = torch.full((3, 3), 1 / 3)


def test_every_way_to_give_the_priors_agrees():
    model, alpha = LinUProp(epsilon=0.05), dirichlet_prior(LABELS)
    expected = model(LABELS, PATH, MASK)
    for found in (
        model(LABELS.view(-1, 1), PATH, MASK.nonzero().flatten()),
        model(LABELS.where(MASK, -1), PATH),
        model(one_hot(LABELS), PATH, MASK),
        model(one_hot(LABELS).half().where(MASK[:, None], torch.nan), PATH, MASK),
        LinUProp(epsilon=0.05, prior="dirichlet")(alpha, PATH, MASK),
        LinUProp(epsilon=0.05, prior="widths")(dirichlet_widths(alpha), PATH, MASK),
        LinUProp()(LABELS, PATH, MASK, compatibility=UNIFORM - 0.05 + 0.15 * torch.eye(3)),
    ):
        close(found, expected, 1e-6)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("weighted", [False, True])
def test_every_adjacency_format_agrees(weighted):
    model, weight = LinUProp(epsilon=0.02), PATH.sum(0) / 2 if weighted else None
    expected = model(LABELS, PATH, MASK, weight)
    coo = torch.sparse_coo_tensor(PATH.flip(0), weight if weighted else torch.ones(6), (4, 4))
    for adjacency in (coo, coo.to_sparse_csr(), coo.to_sparse_csc()):
        close(model(LABELS, adjacency, MASK), expected, 1e-6)
    assert not coo.is_coalesced()
    for index, values in ((EdgeIndex(PATH), weight), (PATH.int(), weight), add_self_loops(PATH, weight)):
        close(model(LABELS, index, MASK, values), expected, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("compatibility", [None, torch.zeros(0, 3, 3)])
@pytest.mark.parametrize("nodes", [0, 1, 4])
def test_a_graph_without_edges_keeps_its_priors(nodes, compatibility, dtype):
    labels = one_hot(LABELS)[:nodes].to(dtype)
    result = LinUProp().analyse(labels, PATH[:, :0], compatibility=compatibility)
    assert result.widths.equal(result.prior_widths)
    assert result.logits.argmax(1).equal(LABELS[:nodes])
    assert result.spectral_radius() == 0


@every_kind
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing_and_inputs_are_left_alone(kind, mode):
    def answers():
        result = problem.analyse(table, prior="dirichlet", tol=1e-4)
        return result.widths, result.influence(), result.logits, result.query(3, "confidence"), result.graph_scores()

    problem = case(kind, 0)
    table = problem.table.float().requires_grad_()
    expected = answers()
    with mode():
        found = answers()
    assert all(one.equal(other) and not other.requires_grad for one, other in zip(found, expected, strict=True))
    assert table.equal(problem.table.float())
    assert problem.edge_index.equal(case(kind, 0).edge_index)


def test_exactly_the_directed_graphs_are_refused():
    pairs = torch.cartesian_prod(torch.arange(4), torch.arange(4)).T
    pairs = pairs[:, pairs[0] != pairs[1]]
    for chosen in range(1, 2**12, 3):
        edge_index = pairs[:, chosen >> torch.arange(12) & 1 == 1]
        if is_undirected(edge_index, num_nodes=4):
            assert LinUProp()(LABELS, edge_index).shape == (4, 3)
        else:
            with pytest.raises(InvalidGraphError, match="undirected"):
                LinUProp()(LABELS, edge_index)


@pytest.mark.parametrize(
    ("settings", "arguments", "cause"),
    [
        ({"prior": "width"}, {}, "Did you mean 'widths'"),
        ({"num_layers": -1}, {}, "num_layers"),
        ({"tol": 0}, {}, "tol"),
        ({"epsilon": 0.4}, {}, "epsilon"),
        ({"epsilon": torch.nan}, {}, "epsilon"),
        ({"num_classes": 2}, {}, "label 2"),
        ({"prior": "widths"}, {}, "shape"),
        ({"prior": "widths"}, {"y": -torch.ones(4, 3)}, "negative"),
        ({"prior": "widths"}, {"y": torch.full((4, 3), torch.nan)}, "finite"),
        ({"prior": "dirichlet"}, {"y": torch.zeros(4, 3)}, "positive"),
        ({}, {"y": LABELS.float()}, "integers"),
        ({}, {"y": LABELS * 0}, "num_classes"),
        ({}, {"y": dirichlet_prior(LABELS)}, "exceed 1"),
        ({}, {"mask": MASK[:3]}, "4 booleans"),
        ({}, {"mask": torch.tensor([4])}, "outside"),
        ({}, {"edge_index": PATH + 1}, "outside"),
        ({}, {"edge_index": PATH - 1}, "outside"),
        ({}, {"edge_index": PATH.T}, r"\[2, edges\]"),
        ({}, {"edge_index": torch.eye(5).to_sparse()}, "4 nodes"),
        ({}, {"edge_index": torch.eye(4).to_sparse(), "edge_weight": torch.ones(4)}, "own weights"),
        ({}, {"edge_weight": torch.ones(5)}, "shape"),
        ({}, {"edge_weight": torch.full((6,), torch.nan)}, "finite"),
        ({}, {"edge_weight": torch.arange(6.0)}, "both directions"),
        ({}, {"compatibility": torch.eye(2)}, "shape"),
        ({}, {"compatibility": 2 * UNIFORM}, "stochastic"),
        ({}, {"compatibility": torch.eye(3).roll(1, 0)}, "symmetric"),
        ({}, {"compatibility": torch.stack([torch.eye(3)] + [UNIFORM] * 5)}, "both directions"),
    ],
)
def test_bad_input_is_refused_by_its_cause(settings, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        LinUProp(**settings)(**{"y": LABELS, "edge_index": PATH, **arguments})


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("query", (1, "entropy"), "Unknown rule"),
        ("query", (-1,), "count"),
        ("attribution", (NODES,), "outside"),
        ("attribution", (0, 3), "3 classes"),
        ("graph_scores", (torch.zeros(2).long(),), "batch"),
    ],
)
def test_bad_questions_are_refused(method, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        getattr(case("shared", 0).analyse(), method)(*arguments)


def test_a_mask_of_zeros_and_ones_is_not_read_as_indices():
    with pytest.raises(ValueError, match=r"mask.bool\(\)"):
        LinUProp()(torch.tensor([0, 1, 1]), torch.tensor([[0, 1], [1, 0]]), torch.tensor([0, 0, 1]))
