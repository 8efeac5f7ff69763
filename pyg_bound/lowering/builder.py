"""Assembles a program, op by op."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from pyg_bound.lowering.symbols import Constant, Unsupported, Value
from pyg_bound.program import ops
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.wiring import Level, Wiring, row_owner

Layout = Literal["out_in", "in_out", "heads"]


class Builder:
    """Equal steps are stored once, and a matrix is moved ahead of the propagation before it.

    That order keeps the ℓ2 shape of a perturbation for longer and makes every model's layers alike.
    """

    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs
        self.ops: list[ops.Op] = []
        self.widths: list[int] = []
        self.levels: list[Level] = []
        self._positions: dict[ops.Op, int] = {}
        self.constants: dict[str, Constant] = {}
        self._products: dict[tuple[Value, str, str], Value] = {}

    def width(self, value: Value) -> int:
        return self.widths[value.index]

    def level(self, value: Value) -> Level:
        return self.levels[value.index]

    def op(self, value: Value) -> ops.Op:
        return self.ops[value.index]

    def rows(self, level: Level) -> int:
        return len(row_owner(level, self.graphs))

    def fixed(self, value: Tensor | float) -> Constant:
        """A constant of the architecture."""
        tensor = torch.as_tensor(value, dtype=torch.float64 if not isinstance(value, Tensor) else None)
        tensor = tensor.to(self.graphs.device, copy=True)
        key = f"constant {tuple(tensor.shape)} {tensor.cpu().numpy().tobytes().hex()}"
        return Constant(key, "constant", False, tensor, lambda _: tensor)

    def derive(self, name: str, function: Callable[..., Tensor], *parts: Constant, label: str = "") -> Constant:
        """A constant computed from others."""
        trained = [part for part in parts if part.trained]
        return Constant(
            key=f"{name}({', '.join(part.key for part in parts)})",
            label=label or (trained[0].label if trained else "constant"),
            trained=bool(trained),
            value=function(*(part.value for part in parts)),
            read=lambda tensors: function(*(part.read(tensors) for part in parts)),
        )

    def source(self, op: ops.Source, width: int, level: Level) -> Value:
        return self._emit(op, width, level)

    def lookup(self, table: Constant, column: int) -> Value:
        return self._emit(ops.Lookup((), self._name(table), column), table.value.size(1), "node")

    def linear(self, value: Value, weight: Constant, layout: Layout = "out_in") -> Value:
        if layout != "heads" and weight.value.dim() != 2:
            raise Unsupported("multiplies by a tensor that is not a matrix")
        key = (value, weight.key, layout)
        if key not in self._products:
            op = self.op(value)
            if layout != "heads" and self._propagates(value.index):
                inputs = [self.linear(Value(index), weight, layout) for index in op.inputs]
                moved = replace(op, inputs=tuple(each.index for each in inputs))
                self._products[key] = self._emit(moved, self.width(inputs[0]), self.level(value))
            else:
                product = ops.Linear((value.index,), self._name(weight), layout)
                width = product.matrix({product.weight: weight.value}).size(1)
                self._products[key] = self._emit(product, width, self.level(value))
        return self._products[key]

    def _propagates(self, index: int) -> bool:
        """The value is a propagation, or a sum or multiple that holds one, so a matrix commutes with it."""
        pending = [index]
        seen: set[int] = set()
        while pending:
            op = self.ops[pending.pop()]
            if isinstance(op, ops.Mix) and op.wiring.kind == "neighbours":
                return True
            if isinstance(op, ops.Add) or (isinstance(op, ops.Scale) and self.constants[op.weight].value.numel() == 1):
                pending += set(op.inputs) - seen
                seen.update(op.inputs)
        return False

    def columns(self, value: Value, index: Any) -> Value:
        """The chosen columns of a value."""
        selection = torch.eye(self.width(value), dtype=torch.float64)[index]
        return self.linear(value, self.fixed(selection.view(-1, self.width(value))))

    def scale(self, value: Value, factor: Constant | float) -> Value:
        if not isinstance(factor, Constant) and factor == 1:
            return value
        return self._same_shape(ops.Scale((value.index,), self._per_channel(value, factor)))

    def shift(self, value: Value, offset: Constant | float) -> Value:
        if not isinstance(offset, Constant) and offset == 0:
            return value
        return self._same_shape(ops.Shift((value.index,), self._per_channel(value, offset)))

    def activate(self, value: Value, name: str, setting: float = 0.0, leak: Constant | float | None = None) -> Value:
        weight = None if leak is None else self._per_channel(value, leak)
        return self._same_shape(ops.Activate((value.index,), name, float(setting), weight))

    def add(self, values: Sequence[Value]) -> Value:
        if len({(self.width(value), self.level(value)) for value in values}) > 1:
            raise Unsupported("adds values of different shapes")
        return values[0] if len(values) == 1 else self._same_shape(ops.Add(tuple(v.index for v in values)))

    def maximum(self, running: Value, new: Value) -> Value:
        return self.add([new, self.activate(self.add([running, self.scale(new, -1)]), "relu")])

    def concat(self, values: Sequence[Value]) -> Value:
        if len({self.level(value) for value in values}) > 1:
            raise Unsupported("concatenates values with different rows")
        op = ops.Concat(tuple(value.index for value in values))
        return self._emit(op, sum(map(self.width, values)), self.level(values[0]))

    def aggregate(self, value: Value, wiring: Wiring, reduce: str = "sum") -> Value:
        if self.level(value) != (wiring.edges.listing if wiring.kind == "scatter" else "node"):
            raise Unsupported("aggregates a value whose rows do not match the index")
        op: ops.Op
        if reduce in ("sum", "add", "mean"):
            op = ops.Mix((value.index,), replace(wiring, mean=True) if reduce == "mean" else wiring)
        elif reduce in ("min", "amin"):
            return self.scale(self.aggregate(self.scale(value, -1), wiring, "max"), -1)
        elif reduce in ("max", "amax", "median"):
            op = ops.Select((value.index,), wiring, "median" if reduce == "median" else "max")
        else:
            raise Unsupported(f"aggregates by {reduce!r}")
        return self._emit(op, self.width(value), wiring.level)

    def attend(self, values: Value, source: Value, target: Value, wiring: Wiring, leak: float) -> Value:
        return self._same_shape(ops.Attend((values.index, source.index, target.index), wiring, leak))

    def _per_channel(self, value: Value, numbers: Constant | float) -> str:
        constant = numbers if isinstance(numbers, Constant) else self.fixed(float(numbers))
        count = constant.value.numel()
        if count != 1 and not count == constant.value.size(-1) == self.width(value):
            raise Unsupported("combines a value with a tensor that has neither one entry nor one per channel")
        return self._name(constant)

    def _name(self, constant: Constant) -> str:
        self.constants.setdefault(constant.key, constant)
        return constant.key

    def _same_shape(self, op: ops.Op) -> Value:
        return self._emit(op, self.widths[op.inputs[0]], self.levels[op.inputs[0]])

    def _emit(self, op: ops.Op, width: int, level: Level) -> Value:
        if op not in self._positions:
            self._positions[op] = len(self.ops)
            self.ops.append(op)
            self.widths.append(width)
            self.levels.append(level)
        return Value(self._positions[op])
