"""The `foreach` and fused optimizer operators: pointwise work on each row of some lists.

Rows whose tensors lie alike need no rule and no plan, and run in one call on the shards.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core._torch import increment_version, is_watched

from .dtensor import DTensor, local_of, wrap
from .mirror import live_mirrors
from .plan import after_write
from .schema import Operator
from .special import SPECIAL


def is_foreach(name: str) -> bool:
    return name.startswith(("_foreach_", "_fused_ada", "_fused_sgd")) and name not in SPECIAL


def call_function(
    otherwise: Callable, function: Callable, args: Sequence[Any], kwargs: dict
) -> Any:
    """Above the dispatcher, for an optimizer's call in which every row lies alike."""
    usual = not (torch.is_grad_enabled() or live_mirrors or is_watched())
    found = _columns(args) if usual and DTensor not in map(type, kwargs.values()) else None
    if found is None:
        return otherwise(function, args, kwargs)
    layouts, shards = found
    results = function(*shards, **kwargs)
    if function.__name__.endswith("_"):
        increment_version(args[0])
        return results and args[0]
    return tuple(map(wrap, map(Tensor.contiguous, results), layouts))


def _columns(args: Sequence[Any]) -> tuple[list, list] | None:
    """The layouts of the first list and the local arguments, if every list lies as the first."""
    if not args or type(args[0]) not in (list, tuple):
        return None
    layouts = [getattr(tensor, "_layout", None) for tensor in args[0]]
    if not all(layout and layout.is_plain for layout in set(layouts)):
        return None
    shards = []
    for arg in args:
        if type(arg) in (list, tuple) and DTensor in map(type, arg):
            if [getattr(tensor, "_layout", None) for tensor in arg] != layouts:
                return None
            arg = [tensor._local_tensor for tensor in arg]
        elif isinstance(arg, DTensor) or (
            type(arg) in (list, tuple) and any(getattr(item, "ndim", 0) for item in arg)
        ):
            return None
        shards.append(arg)
    return layouts, shards


def call_operator(operator: Operator, one_by_one: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """One call for the rows that lie alike, and a plan for each of the rest."""
    if operator.arguments[len(args) - 1].name == "scalars" and isinstance(args[-1], Tensor):
        packet = operator.op.overloadpacket
        return packet.ScalarList(*args[:-1], args[-1].tolist())
    lists = [arg for arg in args if isinstance(arg, list) and arg]
    columns = [column for column in lists if isinstance(column[0], Tensor)]
    alike = list(map(_lie_alike, zip(*columns, strict=True)))
    batch = [index for index, same in enumerate(alike) if same]
    others = [index for index, same in enumerate(alike) if not same]
    written = [column for name in operator.written if (column := args[operator.positions[name]])]

    def whole(value: Any) -> Any:
        return value.full_tensor() if isinstance(value, DTensor) else value

    def rows(indices: list[int], each: Callable, scalar: Callable) -> list:
        return [
            [each(arg[index]) for index in indices]
            if isinstance(arg, list) and arg
            else scalar(arg)
            for arg in args
        ]

    results: dict[int, Tensor] = {}
    if batch:
        shards = rows(batch, local_of, whole)
        outputs = operator.op(*shards, **{name: whole(value) for name, value in kwargs.items()})
        after_write([column[index] for column in written for index in batch])
        for index, output in zip(batch, outputs or (), strict=False):
            first = columns[0][index]
            if isinstance(first, DTensor):
                output = wrap(output.contiguous(), first._layout)
            results[index] = output
    for index in others:
        outputs = one_by_one(rows([index], lambda value: value, lambda value: value), kwargs)
        results[index] = outputs and outputs[0]
    # Autograd counts the writes of other operators itself, and leaves these to their kernels.
    for column in written:
        increment_version(column)
    return [results[index] for index in sorted(results)] if operator.outputs else None


def _lie_alike(row: Sequence[Tensor]) -> bool:
    first = row[0]
    if not isinstance(first, DTensor):
        return not any(isinstance(tensor, DTensor) for tensor in row)
    layout = first._layout
    for tensor in row:
        if tensor._layout is not layout if isinstance(tensor, DTensor) else tensor.ndim:
            return False
    return layout.is_plain
