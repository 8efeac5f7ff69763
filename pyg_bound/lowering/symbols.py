"""What the recorder knows about a tensor."""

from dataclasses import dataclass, field

from torch import Tensor

from pyg_bound.program.program import Reader
from pyg_bound.program.wiring import Degree, Edges


class Unsupported(Exception):
    """A rule cannot read this use of its function."""


class Symbol:
    pass


class Unknown(Symbol):
    """The result of a step that was refused."""


@dataclass(frozen=True)
class Value(Symbol):
    """A value of the program."""

    index: int


@dataclass(frozen=True)
class Constant(Symbol):
    """A tensor that no graph influences. It is ``trained`` if data could have set it."""

    key: str
    label: str
    trained: bool
    value: Tensor = field(compare=False)
    read: Reader = field(compare=False)


@dataclass(frozen=True)
class Fill(Symbol):
    """One number repeated, as from ``torch.ones``."""

    number: float
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Categories(Symbol):
    """Columns of integer node features."""

    columns: tuple[int, ...]


@dataclass(frozen=True)
class EdgeList(Symbol):
    listing: Edges


@dataclass(frozen=True)
class Endpoint(Symbol):
    """Row ``side`` of an edge list."""

    listing: Edges
    side: int


class Membership(Symbol):
    """The batch vector."""


class GraphCount(Symbol):
    """``batch.max()``, give or take a constant."""


class GraphSizes(Symbol):
    """Each graph's number of nodes."""


@dataclass(frozen=True)
class NodeScalar(Symbol):
    """A product of powers of each node's degree."""

    degrees: tuple[Degree, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class IsolatedMask(Symbol):
    """True where the base of ``degree`` is zero."""

    degree: Degree


@dataclass(frozen=True)
class EdgeScalar(Symbol):
    """The weights of ``edges``, times degree factors at the two sides of each edge."""

    edges: Edges
    ends: tuple[tuple[Degree, ...], tuple[Degree, ...]] = ((), ())
    scale: float = 1.0

    def times(self, other: "EdgeScalar") -> "EdgeScalar":
        if self.edges.listing != other.edges.listing or (self.edges.weight and other.edges.weight):
            raise Unsupported("multiplies two sets of edge weights")
        ends = (self.ends[0] + other.ends[0], self.ends[1] + other.ends[1])
        return EdgeScalar(self.edges if self.edges.weight else other.edges, ends, self.scale * other.scale)

    @property
    def is_one(self) -> bool:
        return self == EdgeScalar(self.edges.listing)


@dataclass(frozen=True)
class DegreeScaled(Symbol):
    """A node value times a degree factor, waiting to be sent along edges."""

    value: Value
    factor: NodeScalar


@dataclass(frozen=True)
class Messages(Symbol):
    """A weighted sum of node values, each read at one side of every edge.

    Keeping it apart from the program lets a whole message-passing step become one sparse product.
    """

    endpoint: Endpoint
    terms: tuple[tuple[Value, EdgeScalar], ...]

    @property
    def plain(self) -> Value | None:
        """The node value, if the messages are just copies of it."""
        (value, weight), *others = self.terms
        return value if weight.is_one and not others else None


@dataclass(frozen=True)
class Stack(Symbol):
    values: tuple[Value, ...]
    dim: int


@dataclass(frozen=True)
class Head(Symbol):
    """Probabilities or log-probabilities of these logits."""

    logits: Value
    log: bool
