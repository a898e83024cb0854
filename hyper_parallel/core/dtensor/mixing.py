"""Plain tensors that meet DTensors.

A user's plain tensor may well differ between ranks, so it is refused. Those that torch makes
inside an operator or its gradient are the same everywhere, and do not pass through here.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core._torch import OpOverload, OpOverloadPacket

from .dtensor import DTensor, cross
from .schema import map_tensors, tensors_in

# These read at most the shape, dtype or device of the plain tensor.
_METADATA_ONLY = {
    *("__get__", "__set__", "to", "type_as", "view_as", "reshape_as", "expand_as", "resize_as_"),
    *("is_same_size", "is_set_to", "new", "new_tensor", "result_type"),
    "_has_compatible_shallow_copy_type",
}
_NEVER_PLAIN = frozenset((DTensor, int, float, bool, str, slice, type(None), type(...)))


class _Mixing(threading.local):
    allowed = False


_mixing = _Mixing()


@contextlib.contextmanager
def implicit_replication() -> Iterator[None]:
    """Inside, a plain tensor that meets a DTensor counts as replicated."""
    before, _mixing.allowed = _mixing.allowed, True
    try:
        yield
    finally:
        _mixing.allowed = before


def has_plain_tensor(values: Iterable[Any]) -> bool:
    for value in values:
        if type(value) not in _NEVER_PLAIN and (
            has_plain_tensor(value) if type(value) in (list, tuple) else isinstance(value, Tensor)
        ):
            return True
    return False


def _mixed_rows(args: Sequence[Any]) -> list[Tensor]:
    columns = [arg for arg in args if isinstance(arg, (list, tuple)) and arg]
    rows = [row for row in zip(*columns, strict=False) if DTensor in map(type, row)]
    return [t for row in rows for t in row if isinstance(t, Tensor) and type(t) is not DTensor]


def admit_plain_tensors(function: Callable, args: Any, kwargs: dict) -> tuple[Any, dict]:
    """Let single values pass. Join those that need a gradient, so that they get a plain one."""
    name = getattr(function, "__name__", "")
    if name in _METADATA_ONLY or isinstance(function, (OpOverload, OpOverloadPacket)):
        return args, kwargs
    tensors = tensors_in(args, kwargs)
    plain = [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
    # Each row of a foreach call is an operation of its own.
    for tensor in (
        _mixed_rows(args) if name.startswith(("_foreach_", "_amp_", "_fused_")) else plain
    ):
        if tensor.numel() != 1 and not _mixing.allowed:
            raise RuntimeError(
                f"{name}: got mixed torch.Tensor and DTensor (the plain one has shape "
                f"{list(tensor.shape)}); convert it with DTensor.from_local or distribute_tensor, "
                "or, if it is the same on all ranks, call this inside implicit_replication()"
            )
    grids = [tensor._layout.grid for tensor in tensors if isinstance(tensor, DTensor)]
    if not (grids and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in plain)):
        return args, kwargs
    writes_first = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))

    def join(tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor) or not tensor.requires_grad:
            return tensor
        layout = grids[0].layout(grids[0].replicated, tensor.shape)
        return tensor if writes_first and tensor is args[0] else cross(tensor, layout, layout)

    return map_tensors(join, args, kwargs)
