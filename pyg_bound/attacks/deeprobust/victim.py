"""One graph and its classifier, in the shapes that DeepRobust's attacks on node classifiers expect."""

from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from pyg_bound.lowering import Subject
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.program import Program, margins

NO_EDGE_GRADIENT = "a black box has no gradient with respect to its edges"
#: Keeps DeepRobust's float32 steps finite where a degree near 0 makes the gradient explode.
_MAX_GRADIENT = 1e6


class InapplicableError(Exception):
    """An attack cannot run on a graph. The message is the reason that the report gives."""


def _tamed(gradient: Tensor) -> Tensor:
    return gradient.nan_to_num(0).clamp(-_MAX_GRADIENT, _MAX_GRADIENT)


class Victim(nn.Module):
    """Gives every node the log-probabilities of its graph, as a function of the edges alone.

    DeepRobust sees no self-loops. The graph's own are put back before each forward pass.
    """

    with_relu = True

    def __init__(self, subject: Subject, graph: Graphs) -> None:
        super().__init__()
        self.subject, self.graph, self.nnodes = subject, graph, graph.num_nodes
        self.loops = graph.edge_index[:, graph.edge_index[0] == graph.edge_index[1]]
        self.x = torch.ones(self.nnodes, 1, dtype=torch.float32) if graph.x is None else graph.x.float().cpu()
        self.labels = graph.y.cpu().repeat(self.nnodes)
        self.nfeat, self.hidden_sizes = self.x.size(1), [16]

    @cached_property
    def output(self) -> Tensor:
        return self._per_node(self.subject.logits(self.graph))

    @property
    def nclass(self) -> int:
        return self.output.size(1)

    def predict(self, features: Tensor | None = None, adj: Tensor | None = None) -> Tensor:
        return self.output.clone() if adj is None else self.forward(features, adj)

    def adjacency(self) -> sp.csr_matrix:
        source, target = self.graph.links.cpu().numpy()
        return sp.csr_matrix((np.ones(len(source), np.float32), (source, target)), (self.nnodes, self.nnodes))

    def dense(self) -> Tensor:
        return torch.from_numpy(self.adjacency().toarray())

    def forward(self, features: Tensor | None, adj: Tensor) -> Tensor:
        """``adj`` is ``[nodes, nodes]`` with entries in [0, 1], not normalised."""
        source, target = self._pairs
        return self.on_edges(self._pairs, (adj[source, target] + adj[target, source]) / 2)

    def on_edges(self, edges: Tensor, presence: Tensor) -> Tensor:
        """The output when each of ``edges``, none a self-loop, is there to the degree ``presence``."""
        edges, presence = edges.to(self.graph.device), presence.to(self.graph.device, torch.float64)
        if presence.requires_grad:
            presence.register_hook(_tamed)
        elif bool(((presence == 0) | (presence == 1)).all()):
            return self._per_node(self.subject.logits(self._with_links(edges[:, presence == 1])))
        presence = torch.cat([presence, presence.new_ones(self.loops.size(1))])
        return self._per_node(self.program().logits(self._with_links(edges, presence)))

    def program(self) -> Program:
        if self.subject.program is None:
            raise InapplicableError(NO_EDGE_GRADIENT)
        return self.subject.program

    def margin(self, adjacency: sp.spmatrix) -> float:
        edges = torch.from_numpy(np.stack(adjacency.nonzero())).to(self.loops)
        graph = self._with_links(edges[:, edges[0] != edges[1]])
        return float(margins(self.subject.logits(graph), graph.y))

    @cached_property
    def _pairs(self) -> Tensor:
        return (~torch.eye(self.nnodes, dtype=torch.bool)).nonzero().T

    def _with_links(self, links: Tensor, presence: Tensor | None = None) -> Graphs:
        return self.graph.with_edges(torch.cat([links, self.loops], 1), presence)

    def _per_node(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1).cpu().expand(self.nnodes, -1)
