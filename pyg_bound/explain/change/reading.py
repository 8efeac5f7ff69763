"""From the user's two ``Data`` or ``Batch`` objects to graphs that can be compared."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch_geometric.data import Data

from pyg_bound.errors import InvalidGraphError
from pyg_bound.export import attach
from pyg_bound.intake import read_graphs
from pyg_bound.program.graphs import Graphs
from pyg_bound.threat import Threat

_LEVELS = ("node_attrs", "edge_attrs", "graph_attrs")


def read_versions(before: Data, after: Data | None, device: torch.device | None) -> tuple[Graphs, Graphs]:
    """Where only the attacks that the transform attached set the two apart, each stands for its attack."""
    first = _read(before, device)
    second = first if after is None else _read(after, first.device)
    if after is None and "adv_edge_index" not in before:
        raise ValueError("pass the changed graph as `after`, or a graph with adv_edge_index as BoundHook returns it")
    if after is None:
        second = _read(_attacked(before), first.device)
    elif _same(first.edge_index, second.edge_index) and _same(first.x, second.x):
        first, second = (
            _read(_attacked(data), first.device) if "adv_edge_index" in data else graphs
            for data, graphs in ((before, first), (after, second))
        )
    if len(first) != len(second):
        raise InvalidGraphError(f"before holds {len(first)} graph(s), but after holds {len(second)}")
    if _form(first.x) != _form(second.x):
        raise InvalidGraphError(f"the rows of x are {_form(first.x)} before, but {_form(second.x)} after")
    return first, second


def _read(data: Any, device: torch.device | None) -> Graphs:
    if isinstance(data, Data):
        # Labels play no part, and those of nodes would be refused.
        data = copy.copy(data)
        data.y = None
    return read_graphs(data, Threat(), device)


def _attacked(data: Data) -> Data:
    result = copy.copy(data)
    if "adv_x" in data:
        result.x = data.adv_x
    if not _same(data.edge_index, data.adv_edge_index):
        for name in _read(data, None).edge_attrs:
            del result[name]
        result.edge_index = data.adv_edge_index
        if "adv_edge_index" in getattr(data, "_slice_dict", {}):
            attach(result, "edge_index", data.adv_edge_index, data._slice_dict["adv_edge_index"], data.ptr)
    return result


def _same(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


def _form(value: torch.Tensor | None) -> str:
    if value is None:
        return "absent"
    return f"{'real' if value.is_floating_point() else 'integer'} and of shape {list(value.shape[1:])}"


def attribute_names(graphs: Graphs) -> set[str]:
    return {name for level in _LEVELS for name in getattr(graphs, level)}


def shared_with(graphs: Graphs, other: Graphs) -> Graphs:
    """Without the attributes that ``other`` lacks, or has in another form."""
    shared: dict[str, Any] = {
        level: {
            name: value
            for name, value in getattr(graphs, level).items()
            if _form(value) == _form(getattr(other, level).get(name))
        }
        for level in _LEVELS
    }
    return replace(graphs, withheld=tuple(name for name in graphs.withheld if name in other.withheld), **shared)
