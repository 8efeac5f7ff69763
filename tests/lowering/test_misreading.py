"""Models that agree with a naive recording on ordinary graphs, and differ from it where an attacker could go."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import degree, scatter

from pyg_bound import BoundHook, InvalidGraphError, Threat
from tests.lowering.helpers import W, after_conv, assert_lowers, batch_of, net, refusal, with_attribute
from tests.support.graphs import margin, undirected

#: Never reached by the graphs on which a model is compared with its program.
FAR = 1e6


def in_place(change):
    return lambda x: (change(x), x)[1]


def once_for_each_outlier(x):
    for _ in range((x > FAR).nonzero().size(0)):
        x = -x
    return x


def assign_data(x):
    x.data = x.clamp(max=FAR)


def assign_masked(x):
    x[x > FAR] = 0


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.where(x > FAR, x.round(), x)


HIDDEN_STEPS = {
    "bool": lambda x: -x if (x > FAR).any() else x,
    "item": lambda x: x / max(1.0, x.max().item() / FAR),
    "list": lambda x: -x if x.tolist()[0][0] > FAR else x,
    "allclose": lambda x: -x if torch.allclose(x, x * 0) else x,
    "shape of a selection": lambda x: -x if x[x > FAR].shape != (0,) else x,
    "loop over a selection": once_for_each_outlier,
    "rank of a selection": lambda x: -x if (x[:, 0] > FAR).nonzero().squeeze().dim() == 0 else x,
    "ones like a selection": lambda x: x * (1 if 0.5 > torch.ones_like(x[x > FAR]).numel() else -1),  # noqa: SIM300
    "column view": in_place(lambda x: x[:, :2].clamp_(max=FAR)),
    "flat view": in_place(lambda x: x.view(-1).clamp_(max=FAR)),
    "detached": in_place(lambda x: x.detach().clamp_(max=FAR)),
    "data": in_place(lambda x: x.data.clamp_(max=FAR)),
    "data assigned": in_place(assign_data),
    "masked assignment": in_place(assign_masked),
    "out": in_place(lambda x: torch.clamp(x, max=FAR, out=x)),
    "numpy": lambda x: torch.from_numpy(np.minimum(x.detach().numpy(), FAR)),
    "numpy in place": in_place(lambda x: np.minimum(array := x.detach().numpy(), FAR, out=array)),
    "autograd function": Rounding.apply,
    "rounding cast": lambda x: x + (x / FAR).long(),
}


@pytest.mark.parametrize("name", HIDDEN_STEPS)
def test_a_step_that_seldom_acts_is_refused(name):
    assert refusal(after_conv(HIDDEN_STEPS[name])).faults


def test_a_branch_decided_in_torchscript_is_refused():
    is_far = torch.jit.CompilationUnit("def f(x):\n    return bool(x.max() > 1e6)\n").f
    assert "compiled code" in str(refusal(after_conv(lambda x: -x if is_far(x) else x)))


def test_a_custom_operator_is_not_read_by_its_name():
    library = torch.library.Library("pyg_bound_test", "DEF")
    library.define("relu(Tensor x) -> Tensor")
    library.impl("relu", lambda x: x.clamp(0, FAR), "CPU")
    assert "pyg_bound_test.relu" in str(refusal(after_conv(torch.ops.pyg_bound_test.relu)))


def test_a_custom_gradient_does_not_prevent_reading():
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

    assert_lowers(after_conv(Reversal.apply))


def test_a_branch_on_a_weight_is_refused():
    model = net(lambda m, d: m.conv(d.x, d.edge_index) * (1 if m.head.bias[0] < FAR else -1))
    assert "its weights" in str(refusal(model))


@pytest.mark.parametrize(
    "is_special",
    [
        lambda d: len(d.x) == 5,
        lambda d: d.x.size(0) == 5,
        lambda d: int(d.num_nodes) == 5,
        lambda d: d.num_graphs == 1,
        lambda d: len(d) == 1,
        lambda d: int(d.batch.max()) == 0,
    ],
)
def test_a_path_taken_only_for_one_small_graph_is_refused(is_special):
    model = net(lambda m, d: m.conv(d.x.clamp(max=FAR) if is_special(d) else d.x, d.edge_index))
    assert "blackbox=True" in str(refusal(model, batch_of((5,))))


def test_a_division_by_the_degree_is_refused_since_isolating_a_node_gives_nan():
    def mean_over(divisor):
        def body(m, d):
            row, col = d.edge_index
            total = scatter(m.lin(d.x)[row], col, dim_size=d.num_nodes)
            return total / divisor(degree(col, d.num_nodes, d.x.dtype)).view(-1, 1)

        return net(body, lin=nn.Linear(3, W))

    path = Data(x=torch.randn(3, 3, dtype=torch.float64), edge_index=undirected([(0, 1), (1, 2)]))
    assert "clamp(min=1)" in str(refusal(mean_over(lambda count: count), path, Threat(flips=1)))
    assert_lowers(mean_over(lambda count: count.clamp(min=1)))


@pytest.mark.parametrize("blackbox", [False, True])
@pytest.mark.parametrize(
    ("classes", "finish"),
    [
        (1, lambda z: 1 - z.sigmoid()),
        (1, lambda z: z.sigmoid().clamp(1e-7, 1 - 1e-7)),
        (1, lambda z: (z.tanh() + 1) / 2),
        (1, lambda z: (z.sigmoid() + (2 * z).sigmoid()) * 0.5),
        (1, F.relu),
        (2, lambda z: z.softmax(1)[:, 1]),
        (2, lambda z: z.log_softmax(1)[:, 1:]),
        (2, lambda z: z.sigmoid().mean(1)),
    ],
)
def test_a_probability_is_not_taken_for_a_logit(classes, finish, blackbox):
    assert "never changes sign" in str(refusal(net(finish=finish, classes=classes), blackbox=blackbox))


@pytest.mark.parametrize("pool", [gnn.global_mean_pool, gnn.global_max_pool])
def test_pooled_node_probabilities_are_not_taken_for_a_logit(pool):
    model = after_conv(torch.sigmoid, conv=gnn.GCNConv(3, 1), head=nn.Identity(), pool=pool)
    assert "never changes sign" in str(refusal(model))


@pytest.mark.parametrize("finish", [torch.tanh, lambda z: z.sigmoid() - 0.5])
def test_a_bounded_score_of_either_sign_is_a_logit(finish):
    model = net(finish=finish, classes=1)
    assert_lowers(model, expected=F.pad(model(batch_of()), (1, 0)))


def test_an_attribute_whose_level_is_ambiguous_is_never_misread():
    model = net(lambda m, d: m.conv(d.x, d.edge_index, d.strength))
    hook = BoundHook(model, Threat(), attacks=[], example=with_attribute(batch_of(), "strength", "num_edges"))
    pair = Data(x=torch.randn(2, 3, dtype=torch.float64), edge_index=undirected([(0, 1)]), y=torch.tensor([0]))
    batch = with_attribute(Batch.from_data_list([pair]), "strength", "num_edges")
    try:
        torch.testing.assert_close(hook(batch).certified_margin, margin(model, batch).detach())
    except InvalidGraphError as error:
        assert "'strength' had a row for each edge" in str(error)
