"""auto_LiRPA's CROWN beside our one-pass verifier, on the same model and graphs. auto_LiRPA must be importable.

It takes one dense graph a call, and has no ball for each node, so it gets the box around that ball.
"""

import time
import warnings
from typing import Any

import torch
from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_dense_adj

from benchmarks.common import forward_seconds, measure, options, print_table, trained
from pyg_bound import Threat

EPS, GRAPHS = 0.02, 128


class Dense(nn.Module):
    def __init__(self, model: Any, graph: Data) -> None:
        super().__init__()
        edges, weights = gcn_norm(graph.edge_index, num_nodes=graph.num_nodes)
        self.register_buffer("adjacency", to_dense_adj(edges, edge_attr=weights)[0])
        self.layers, self.head = nn.ModuleList(), model.head
        for conv in model.convs:
            self.layers.append(nn.Linear(conv.in_channels, conv.out_channels))
            self.layers[-1].load_state_dict({"weight": conv.lin.weight, "bias": conv.bias})

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x.transpose(1, 2).matmul(self.adjacency).transpose(1, 2)).relu()
        return self.head(x.sum(1) / len(self.adjacency))


def crown(model: nn.Module, graph: Data) -> tuple[float, float, float]:
    """The lower bound on the margin, the seconds for building, and the seconds for bounding."""
    x, start = graph.x[None], time.perf_counter()
    bounded = BoundedModule(Dense(model, graph), x)
    built = time.perf_counter()
    direction = (2.0 * nn.functional.one_hot(graph.y, 2) - 1)[None]
    with torch.no_grad():
        box = BoundedTensor(x, PerturbationLpNorm(norm=torch.inf, eps=EPS))
        lower, _ = bounded.compute_bounds(x=(box,), C=direction, method="CROWN", bound_upper=False)
    return float(lower), built - start, time.perf_counter() - built


def main() -> None:
    model, _, test = trained("Mutagenicity", options(__doc__).data_root)
    graphs = test.graphs[:GRAPHS]
    batches = [Batch.from_data_list(graphs)]
    with warnings.catch_warnings(action="ignore"):
        lower, building, bounding = torch.tensor([crown(model, graph) for graph in graphs]).T
    ours = measure(model, batches, Threat(EPS), 9, attacks=[], effort="fast")
    times = {
        "pyg_bound, fast": ours["ms a graph"],
        "CROWN, bounding": 1e3 * float(bounding.mean()),
        "CROWN, building too": 1e3 * float((building + bounding).mean()),
    }
    errors = [ours["verified"], *[float((lower <= 0).double().mean())] * 2]
    forward = 1e3 * forward_seconds(model, batches) / GRAPHS
    print_table(
        [
            {
                "verifier": name,
                "verified": error,
                "ms a graph": ms,
                "forward passes": round(ms / forward),
                "times ours": round(ms / ours["ms a graph"]),
            }
            for (name, ms), error in zip(times.items(), errors, strict=True)
        ]
    )


if __name__ == "__main__":
    main()
