"""Operators that a sharding rule cannot describe: aliasing, `out=`, metadata and lists."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .dtensor import DTensor, local_of, wrap, wrap_view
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


_SPECIAL: dict[str, Callable] = {
    "detach": _detach,
    "alias": _detach,
    "resize": _resize,
    "resize_as": lambda tensor, other, **_: _resize(tensor, other.shape),
    "set": _set,
    "equal": _equal,
    "is_same_size": lambda first, second: first.shape == second.shape,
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


def is_elementwise_on_lists(name: str) -> bool:
    return name.startswith(("_foreach_", "_fused_ada", "_fused_sgd")) and name not in _SPECIAL


def special(operator: Operator) -> Callable | None:
    if "c10d" in operator.op.namespace:
        return functools.partial(_refuse_collective, operator.op)
    if operator.outs:
        return functools.partial(_write_out, operator, operator.functional())
    if torch.Tag.inplace_view in operator.op.tags and operator.name not in _SPECIAL:
        view = getattr(aten, operator.name)
        return lambda tensor, *args: _become(tensor, view(tensor, *args))
    return _SPECIAL.get(operator.name)


def foreach(operator: Operator, one_by_one: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """One call on the shards for the rows that lie alike, and a plan for each of the rest."""
    if operator.arguments[len(args) - 1].name == "scalars" and isinstance(args[-1], Tensor):
        packet = operator.op.overloadpacket
        return packet.ScalarList(*args[:-1], args[-1].tolist())
    lists = [arg for arg in args if isinstance(arg, list) and arg]
    columns = [column for column in lists if isinstance(column[0], Tensor)]
    alike = list(map(_lie_alike, zip(*columns, strict=True)))
    batch = [index for index, same in enumerate(alike) if same]
    others = [index for index, same in enumerate(alike) if not same]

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
        written = [args[operator.positions[name]] for name in operator.written]
        after_write([column[index] for column in written if column for index in batch])
        for index, output in zip(batch, outputs or (), strict=False):
            first = columns[0][index]
            if isinstance(first, DTensor):
                output = wrap(output.contiguous(), first._layout)
            results[index] = output
    for index in others:
        outputs = one_by_one(rows([index], lambda value: value, lambda value: value), kwargs)
        results[index] = outputs and outputs[0]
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
