"""Operators that a sharding rule cannot describe: aliasing, `out=`, metadata and lists."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .dtensor import DTensor, local_of, wrap_view
from .placements import MAX
from .plan import after_write
from .route import move
from .schema import Operator, tensors_in

aten: Any = torch.ops.aten


def _detach(tensor: DTensor) -> DTensor:
    return wrap_view(tensor._local_tensor, tensor._layout, tensor._mirror)


def _become(tensor: Tensor, value: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        raise TypeError("a plain tensor cannot be resized to, or set to, a DTensor")
    tensor.data = value
    return tensor


def _resize(tensor: Tensor, size: Sequence[int], memory_format: Any = None) -> Tensor:
    if tensor.shape == tuple(size):
        return tensor
    if tensor.numel() and not tensor.is_contiguous():
        raise RuntimeError("resize_ needs a contiguous DTensor; call contiguous() first")
    flat, extra = tensor.view(-1), math.prod(size) - tensor.numel()
    flat = torch.cat([flat, flat.new_empty(extra)]) if extra > 0 else flat[: math.prod(size)]
    return _become(tensor, flat.view(size))


def _set(tensor: Tensor, source: Any = None, *_: Any, **__: Any) -> Tensor:
    if not isinstance(source, DTensor):
        raise TypeError("set_ on a DTensor takes another DTensor; call to_local() to reach storage")
    return _become(tensor, source)


def _write_out(operator: Operator, functional: Any, *args: Any, **kwargs: Any) -> Any:
    if functional is None:
        raise NotImplementedError(f"{operator.op} is not supported on DTensors; leave out out=")
    outs = tuple(kwargs.pop(name) for name in operator.outs)
    out: Any = outs[0] if len(outs) == 1 else outs
    if not tensors_in(args, kwargs):
        kwargs.update(dtype=out.dtype, device=out.device)
    compute_into(out, operator.name, functional, args, kwargs)
    return out if operator.outputs else None


def compute_into(out: Any, name: str, function: Callable, args: Any, kwargs: dict) -> None:
    """What `function(*args, **kwargs, out=out)` does. `out` keeps its placements."""
    if name in ("sum", "nansum", "mean", "prod", "cumsum", "cumprod"):
        kwargs["dtype"] = kwargs.get("dtype") or out.dtype
    results = function(*args, **kwargs)
    pairs = [(out, results)] if isinstance(out, Tensor) else zip(out, results, strict=True)
    for target, result in pairs:
        if not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(
                f"result type {result.dtype} can't be cast to the output type {target.dtype}"
            )
        if target.shape != result.shape and not target.numel():
            _become(target, torch.empty_like(result, dtype=target.dtype))
        _resize(target, result.shape).copy_(result)


def _unscale(grads: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """GradScaler's step. Every rank must see an overflow on any, or the replicas part."""
    found = local_of(found_inf)
    shards = [local_of(grad) for grad in grads]
    aten._amp_foreach_non_finite_check_and_unscale_(shards, found, local_of(inv_scale))
    after_write(grads)
    for grid in dict.fromkeys(grad._layout.grid for grad in grads if isinstance(grad, DTensor)):
        terms = grid.layout((MAX,) * len(grid.sizes), found.shape)
        found.copy_(move(found, terms, terms.placed(grid.replicated)))


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first == second).all())


SPECIAL: dict[str, Callable] = {
    "detach": _detach,
    "alias": _detach,
    "resize": _resize,
    "resize_as": lambda tensor, other, **_: _resize(tensor, other.shape),
    "set": _set,
    "equal": _equal,
    **dict.fromkeys(("is_same_size", "_has_same_storage_numel"), lambda a, b: a.shape == b.shape),
    "is_pinned": lambda tensor, *_: local_of(tensor).is_pinned(),
    "record_stream": lambda tensor, stream: local_of(tensor).record_stream(stream),
    "_amp_foreach_non_finite_check_and_unscale": _unscale,
    "_foreach_norm": lambda tensors, ord=2, dtype=None: [
        torch.linalg.vector_norm(tensor, ord, dtype=dtype) for tensor in tensors
    ],
    "_foreach_powsum": lambda tensors, ord=2, dtype=None: [
        tensor.abs().pow(ord).sum(dtype=dtype) for tensor in tensors
    ],
    "_foreach_max": lambda tensors: [tensor.max() for tensor in tensors],
    "_foreach_mm": lambda left, right: list(map(torch.mm, left, right)),
}


def _refuse_collective(op: Any, *_: Any, **__: Any) -> None:
    raise NotImplementedError(f"{op} takes plain tensors; use redistribute, or pass to_local()")


def special(operator: Operator) -> Callable | None:
    if "c10d" in operator.op.namespace:
        return functools.partial(_refuse_collective, operator.op)
    if operator.outs:
        return functools.partial(_write_out, operator, operator.functional())
    if torch.Tag.inplace_view in operator.op.tags and operator.name not in SPECIAL:
        view = getattr(aten, operator.name)
        return lambda tensor, *args: _become(tensor, view(tensor, *args))
    return SPECIAL.get(operator.name)
