"""Turns the steps that a builder has collected into a program with named blocks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from pyg_bound.lowering.builder import Builder
from pyg_bound.lowering.symbols import Value
from pyg_bound.program import ops
from pyg_bound.program.program import Program


def finish(builder: Builder, output: Value) -> Program:
    """The steps that ``output`` needs, with each weight under a readable name."""
    needed = {output.index}
    for index in range(output.index, -1, -1):
        if index in needed:
            needed.update(builder.ops[index].inputs)
    position = {old: new for new, old in enumerate(sorted(needed))}
    names: dict[str, str] = {}
    steps = []
    for old in position:
        op = builder.ops[old]
        changes: dict[str, Any] = {"inputs": tuple(position[index] for index in op.inputs)}
        if op.block is not None:
            changes["weight"] = names.setdefault(op.block, _unused(builder.constants[op.block].label, names))
        steps.append(replace(op, **changes))
    constants = {name: builder.constants[key] for key, name in names.items()}
    roles: dict[str, str] = {}
    for index, op in enumerate(steps):
        if op.block is not None and constants[op.block].trained:
            role = _role(index, steps)
            roles[op.block] = _stricter(roles.get(op.block, role), role)
    return Program(
        ops=tuple(steps),
        widths=tuple(builder.widths[old] for old in position),
        levels=tuple(builder.levels[old] for old in position),
        weights={name: constant.value.detach().to(torch.float64, copy=True) for name, constant in constants.items()},
        roles=roles,
        readers={name: constant.read for name, constant in constants.items()},
    )


def _unused(label: str, names: dict[str, str]) -> str:
    taken = set(names.values())
    return next(name for n in range(len(taken) + 1) if (name := f"{label}#{n + 1}" if n else label) not in taken)


def _role(index: int, steps: Sequence[ops.Op]) -> str:
    op = steps[index]
    if not isinstance(op, ops.Linear):
        return {ops.Shift: "bias", ops.Scale: "scale", ops.Activate: "slope", ops.Lookup: "embedding"}[type(op)]
    if op.layout == "heads":
        return "attention"
    shifted = {index, *(at for at, other in enumerate(steps) if isinstance(other, ops.Shift) and index in other.inputs)}
    readers = [other for other in steps if isinstance(other, ops.WiredOp) and shifted & set(other.inputs)]
    propagated = any(reader.wiring.kind != "pool" for reader in readers)
    return "U" if steps[op.inputs[0]] == ops.Input((), "x") and not propagated else "W"


def _stricter(first: str, second: str) -> str:
    """The role of a tied block. A diagonal's norm is too small for any other use of the same numbers."""
    return second if first in ("scale", "slope", "U") else first
