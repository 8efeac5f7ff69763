"""An undirected graph, read from any of PyG's adjacency formats."""

import warnings
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch_geometric import EdgeIndex
from torch_geometric.index import index2ptr
from torch_geometric.typing import Adj
from torch_geometric.utils import is_sparse, to_edge_index

from pyg_bound.errors import InvalidGraphError
from pyg_bound.uncertainty.priors import describe

_DIRECTED = "the graph must be undirected, with every edge in both directions; see torch_geometric.utils.to_undirected"


class Edges:
    """Both directions of every edge, sorted by ``target``, without self-loops.

    Args:
        adjacency: An ``edge_index`` or a sparse matrix, whose values are weights.
        weight: One weight for each column of ``edge_index``.
        like: A table with a row for each node, which sets the dtype and the device.
    """

    def __init__(self, adjacency: Adj, weight: Tensor | None, like: Tensor) -> None:
        self.num_nodes = len(like)
        index, weight = _read(adjacency, weight, self.num_nodes)
        index = index.to(like.device)
        self.num_given = index.size(1)
        if not _balanced(index):
            raise InvalidGraphError(_DIRECTED)
        # Either row may serve as the target in an undirected graph, and PyG sorts by the first.
        target, source = index.int() if max(self.num_nodes, self.num_given) < 2**31 else index
        self._kept: Tensor | slice = slice(None)
        if bool((target == source).any() or (target[1:] < target[:-1]).any()):
            order = target.argsort(stable=True)
            self._kept = order[(target != source)[order]]
        self.target, self.source = target[self._kept], source[self._kept]
        self.ptr = index2ptr(self.target, self.num_nodes)
        self.weight = None if weight is None else self.align(weight.detach().to(like), "edge weights")

    @cached_property
    def reverse(self) -> Tensor:
        """For each edge, the position of its opposite."""
        target, source = self.target.long(), self.source.long()
        forward = (target * self.num_nodes + source).argsort(stable=True)
        backward = (source * self.num_nodes + target).argsort(stable=True)
        return torch.empty_like(forward).scatter_(0, forward, backward)

    def align(self, values: Tensor, name: str) -> Tensor:
        """Values given for each of the user's edges, in our order."""
        values = values[self._kept]
        if not torch.allclose(values, values[self.reverse], rtol=1e-5, atol=1e-12):
            raise InvalidGraphError(f"{name} must be the same in both directions of each edge")
        return values

    def collect(self, values: Tensor) -> Tensor:
        """Sums a value of each edge at its target."""
        return torch.segment_reduce(values, "sum", offsets=self.ptr, unsafe=True)

    def __matmul__(self, x: Tensor) -> Tensor:
        """The weighted adjacency times ``x``."""
        if x.dtype == torch.float32:
            # The same product by a kernel that prefetches rows. It is faster in float32 only.
            return embedding_bag(
                self.source, x, self.ptr, mode="sum", per_sample_weights=self.weight, include_last_offset=True
            )
        values = x.new_ones(len(self.source)) if self.weight is None else self.weight
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            return torch.sparse_csr_tensor(self.ptr, self.source, values, (len(x), len(x)), check_invariants=False) @ x


def _read(adjacency: Adj, weight: Tensor | None, num_nodes: int) -> tuple[Tensor, Tensor | None]:
    if is_sparse(adjacency):
        shape = (adjacency.size(0), adjacency.size(1))
        if shape != (num_nodes, num_nodes):
            raise InvalidGraphError(f"the adjacency has shape {shape}, but y has {num_nodes} nodes")
        if weight is not None:
            raise InvalidGraphError("a sparse adjacency holds its own weights; leave out edge_weight")
        # to_edge_index would mark the user's tensor as coalesced without making it so.
        is_coo = isinstance(adjacency, Tensor) and adjacency.is_sparse
        adjacency, weight = to_edge_index(adjacency.coalesce() if is_coo else adjacency)
    if not isinstance(adjacency, Tensor):
        raise TypeError(f"edge_index must be a tensor or a sparse matrix, not {type(adjacency).__name__}")
    index = adjacency.as_tensor() if isinstance(adjacency, EdgeIndex) else adjacency
    if index.dim() != 2 or len(index) != 2 or index.dtype not in (torch.int32, torch.int64):
        raise InvalidGraphError(f"edge_index must be integers of shape [2, edges], not {describe(index)}")
    if weight is not None and weight.shape != index.shape[1:]:
        raise InvalidGraphError(f"edge_weight must have shape [{index.size(1)}], not {list(weight.shape)}")
    if not index.numel():
        return index, None
    lowest, highest = index.aminmax()
    if lowest < 0 or highest >= num_nodes:
        raise InvalidGraphError(f"edge_index names a node outside the {num_nodes} of y")
    if weight is not None:
        lightest, heaviest = weight.aminmax()
        if not 0 <= lightest <= heaviest < torch.inf:
            raise InvalidGraphError("edge weights must be finite and not negative")
        weight = None if lightest == heaviest == 1 else weight
    return index, weight


def _balanced(index: Tensor) -> bool:
    """Whether a 64-bit checksum, in which opposite edges cancel, is zero. A sort would outlast the propagation."""
    offset, sums = 0x2545F4914F6CDD1D, []
    for block in index.split(2**17, dim=1):
        first, second = block.long()
        mixed = (first + offset).mul_(second + offset)
        sums.append(mixed.bitwise_xor_(mixed >> 29).mul_(first - second).sum())
    return not torch.stack(sums).sum()
