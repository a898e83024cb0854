"""What is known of an operator before it is called, and how its arguments are walked."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core._torch import OpOverload, fastest_call, schema_of

from .dtensor import DTensor
from .layout import Grid
from .signature import Call, Operand

_NUMBERS = frozenset((float, int, complex))


class Operator:
    def __init__(self, op: OpOverload) -> None:
        schema = schema_of(op)
        self.op, self.arguments, self.outputs = op, schema.arguments, len(schema.returns)
        self.positions = {argument.name: index for index, argument in enumerate(self.arguments)}
        self.defaults = {a.name: a.default_value for a in self.arguments}
        self.written = [a.name for a in self.arguments if a.alias_info and a.alias_info.is_write]
        self.outs = [argument.name for argument in self.arguments if argument.is_out]
        self.is_view, self.call = op.is_view, fastest_call(op)
        name = schema.name.removeprefix("aten::")
        self.in_place = name.endswith("_") and not name.endswith("__") and bool(self.written)
        # The name under which its rule is registered.
        self.name = name[:-1] if self.in_place else name

    def functional(self) -> OpOverload | None:
        """The overload that returns what this `out=` overload writes."""
        mine = [(a.name, a.type) for a in self.arguments if not a.is_out]
        packet = self.op.overloadpacket
        for other in (getattr(packet, overload) for overload in packet.overloads()):
            schema = schema_of(other)
            shared = [(a.name, a.type) for a in schema.arguments if a.name in self.positions]
            rest = [a for a in schema.arguments if a.name not in self.positions]
            if (
                shared == mine
                and not schema.is_mutable
                and all(a.has_default_value() for a in rest)
            ):
                return other
        return None

    def bind(self, args: Iterable[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.positions, args, strict=False)), **kwargs}


def map_tensors(function: Callable[[Tensor], Any], args: Any, kwargs: dict) -> tuple[list, dict]:
    """Replace each tensor argument, in lists too. Every walk has this order."""

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value)
        return type(value)(map(visit, value)) if type(value) in (list, tuple) else value

    return list(map(visit, args)), {name: visit(value) for name, value in kwargs.items()}


def tensors_in(args: Any, kwargs: dict) -> list[Tensor]:
    found: list[Tensor] = []
    for value in (*args, *kwargs.values()):
        if type(value) in (list, tuple):
            found += tensors_in(value, {})
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def unwrap(values: Iterable[Any], key: list, by_value: bool) -> list:
    """The local arguments. All that a plan depends on is added to `key`.

    Numbers count by type alone unless `by_value`, so that a new learning rate needs no new plan.
    """
    shards = []
    for value in values:
        kind = type(value)
        if kind is DTensor:
            if value._mirror is not None:
                value._mirror.refresh()
            key.append(value._layout)
            value = value._local_tensor
            key.append(value.dtype)
        elif kind in _NUMBERS:
            key.append(value if by_value else kind)
        elif kind is list or kind is tuple:
            key.append((len(value),))
            value = unwrap(value, key, by_value)
        elif isinstance(value, Tensor):
            key.append((value.shape, value.stride(), value.dtype))
        else:
            key.append(value)
        shards.append(value)
    return shards


def describe(
    name: str, args: Any, kwargs: dict, bind: Callable[[list, dict], dict], outputs: int = 1
) -> tuple[Grid, Call]:
    """The call as rules see it. Plain tensors count as replicated."""
    grids = [t._layout.grid for t in tensors_in(args, kwargs) if isinstance(t, DTensor)]
    grid = grids[0]
    for other in grids:
        if other is not grid and other.identity != grid.identity:
            raise ValueError(
                f"{name}: its DTensors are on different meshes, {grid.mesh} with ranks "
                f"{grid.identity[1]} and {other.mesh} with ranks {other.identity[1]}; put them on "
                "one mesh, with distribute_tensor(x.full_tensor(), mesh, placements)"
            )
    operands: list[Operand] = []

    def to_operand(tensor: Tensor) -> Operand:
        if isinstance(tensor, DTensor):
            layout = tensor._layout
            if layout.grid is not grid:
                layout = grid.layout(layout.placements, layout.shape, layout.stride, layout.start)
        else:
            strides = tensor.stride() if tensor.layout is torch.strided else None
            layout = grid.layout(grid.replicated, tensor.shape, strides)
        operands.append(Operand(layout, tensor.dtype))
        return operands[-1]

    given = map_tensors(to_operand, args, kwargs)
    return grid, Call(name, given, bind(*given), operands, outputs)
