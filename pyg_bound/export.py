"""From our ``Graphs`` back to PyG's ``Data`` and ``Batch``."""

import copy
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

from pyg_bound.program.graphs import Graphs


class _Withheld:
    """Stands for an attribute that cannot follow a graph through attacks, so that a model which needs it fails."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name}, withheld: it is not a tensor with a row for each node, edge or graph>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"the model reads {self!r}")

    __bool__ = __len__ = __getitem__ = __iter__ = __index__ = __eq__ = _refuse
    __hash__ = object.__hash__


def feature_dtype(data: Data) -> torch.dtype:
    return torch.float64 if data.x is None else data.x.dtype


def user_features(graphs: Graphs, data: Data, key: str) -> dict[str, Tensor]:
    """The features of ``graphs`` in the dtype and shape of ``data.x``, if there are any."""
    return {} if graphs.x is None else {key: graphs.x.to(data.x.dtype).view(data.x.shape)}


def to_batch(graphs: Graphs) -> Batch:
    """A ``Batch`` of copies, which a model is free to change in place."""
    x = graphs.x if graphs.x is None or not graphs.flat_x else graphs.x[:, 0]
    single = torch.arange(len(graphs) + 1)
    groups: list[tuple[Mapping[str, Tensor | None], Tensor]] = [
        ({"x": x, **graphs.node_attrs}, graphs.ptr),
        ({"edge_index": graphs.edge_index, **graphs.edge_attrs}, graphs.edge_ptr),
        (graphs.graph_attrs, single),
    ]
    batch = Batch(batch=graphs.batch.clone(), ptr=graphs.ptr.clone())
    batch._num_graphs, batch._slice_dict, batch._inc_dict = len(graphs), {}, {}
    for tensors, slices in groups:
        for key, value in tensors.items():
            if value is not None:
                attach(batch, key, value.clone(), slices, graphs.ptr)
    for name in graphs.withheld:
        batch[name] = _Withheld(name)
    if x is None:
        batch.num_nodes, batch._num_nodes = graphs.num_nodes, graphs.sizes.tolist()
    return batch


def attach(data: Data, key: str, value: Tensor, slices: Tensor, ptr: Tensor) -> None:
    """Sets an attribute so that it survives ``batch[i]`` and ``to_data_list()``."""
    data[key] = value
    if hasattr(data, "_slice_dict"):
        increments = ptr[:-1].cpu() * ("index" in key)
        data._slice_dict = {**data._slice_dict, key: slices.cpu()}
        data._inc_dict = {**data._inc_dict, key: increments}


def copy_with(
    data: Data, graphs: Graphs, nodes: Mapping[str, Tensor], edges: str | None, values: Mapping[str, Tensor]
) -> Data:
    """A shallow copy of ``data`` with the edges of ``graphs`` under the key ``edges``, and other results."""
    result = copy.copy(data)
    device = next((value.device for _, value in data.items() if isinstance(value, Tensor)), graphs.device)
    if edges is not None:
        attach(result, edges, graphs.edge_index.to(device), graphs.edge_ptr, graphs.ptr)
    for tensors, slices in ((nodes, graphs.ptr), (values, torch.arange(len(graphs) + 1))):
        for key, value in tensors.items():
            attach(result, key, value.to(device), slices, graphs.ptr)
    return result
