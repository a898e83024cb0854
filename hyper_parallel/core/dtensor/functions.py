"""`DTensor.__torch_function__`: what is seen, or done faster, above the dispatcher."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.core._torch import (
    OpOverload,
    OpOverloadPacket,
    any_requires_grad,
    dispatch_mode_count,
    in_forward_ad,
    increment_version,
    no_torch_function,
    skipping_override_check,
)

from . import fused
from .dispatch import plans, remember, trace
from .dtensor import DTensor, cross, wrap
from .mirror import live_mirrors
from .plan import arranged
from .schema import map_tensors, tensors_in, unwrap

Handler = Callable[[Callable, Sequence[Any], dict[str, Any]], Any]

handlers: dict[Callable, Handler] = {}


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


# These read at most the shape, dtype or device of the plain tensor.
_NO_MIXING = frozenset(
    """
    __get__ __set__ to type_as view_as reshape_as expand_as resize_as_ is_same_size is_set_to new
    new_tensor result_type _has_compatible_shallow_copy_type
    """.split()  # noqa: SIM905
)


def _has_plain_tensor(values: Any) -> bool:
    for value in values:
        kind = type(value)
        if kind is DTensor or kind is int or kind is float:
            continue
        if isinstance(value, Tensor) or (
            (kind is list or kind is tuple) and _has_plain_tensor(value)
        ):
            return True
    return False


def _admit_plain_tensors(function: Callable, args: Any, kwargs: dict) -> tuple[Any, dict]:
    """A user's plain tensor may well differ between ranks. Those that torch makes do not."""
    name = getattr(function, "__name__", "")
    if name in _NO_MIXING or isinstance(function, (OpOverload, OpOverloadPacket)):
        return args, kwargs
    tensors = tensors_in(args, kwargs)
    plain = [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
    # Each row of a foreach call is an operation of its own.
    checked = _mixed_rows(args) if name.startswith(("_foreach_", "_amp_", "_fused_")) else plain
    for tensor in checked:
        if tensor.numel() != 1 and not _mixing.allowed:
            raise RuntimeError(
                f"{name}: got mixed torch.Tensor and DTensor (the plain one has shape "
                f"{list(tensor.shape)}); convert it with DTensor.from_local or distribute_tensor, "
                "or, if it is the same on all ranks, call this inside implicit_replication()"
            )
    grids = [tensor._layout.grid for tensor in tensors if isinstance(tensor, DTensor)]
    if not (grids and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in plain)):
        return args, kwargs

    # Joined differentiably, so that a plain tensor gets a plain gradient.
    def join(tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor) or not tensor.requires_grad:
            return tensor
        layout = grids[0].layout(grids[0].replicated, tensor.shape)
        return cross(tensor, layout, layout)

    written = int(name.endswith("_") and not name.endswith("__") or name == "__setitem__")
    joined = [_map_keeping_tuples(join, value) for value in args[written:]]
    return (*args[:written], *joined), map_tensors(join, (), kwargs)[1]


def _map_keeping_tuples(function: Callable, value: Any) -> Any:
    [mapped], _ = map_tensors(function, [value], {})
    return tuple(mapped) if isinstance(value, tuple) else mapped


def _mixed_rows(args: Sequence[Any]) -> list[Tensor]:
    columns = [arg for arg in args if isinstance(arg, (list, tuple)) and arg]
    rows = [row for row in zip(*columns, strict=False) if DTensor in map(type, row)]
    return [t for row in rows for t in row if isinstance(t, Tensor) and type(t) is not DTensor]


def call_through(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _has_plain_tensor(args) or (kwargs and _has_plain_tensor(kwargs.values())):
        args, kwargs = _admit_plain_tensors(function, args, kwargs)
    with no_torch_function():
        return function(*args, **kwargs)


def _run_backward(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """With this hook left on, so that checkpointing recomputes along the path that forward took."""
    return skipping_override_check(function)(*args, **kwargs)


def _run_fused(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _has_plain_tensor(args) or _has_plain_tensor(kwargs.values()):
        args, kwargs = _admit_plain_tensors(function, args, kwargs)
    with no_torch_function():
        plan = None if in_forward_ad() else fused.plan_for(function, args, kwargs)
        return plan.run(args, kwargs) if plan else function(*args, **kwargs)


def _run_embedding(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    indices, weight = args
    padding, rows = kwargs["padding_idx"], weight.shape[0]
    if kwargs["max_norm"] is not None or not -rows <= (padding or 0) < rows:
        return call_through(function, args, kwargs)
    padding = -1 if padding is None else padding % rows
    return torch.embedding(weight, indices, padding, kwargs["scale_grad_by_freq"], kwargs["sparse"])


def _run_tensor_split(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """torch reads the indices straight from memory."""
    rest, kwargs = map_tensors(lambda indices: indices.tolist(), args[1:], kwargs)
    return call_through(function, (*args[:1], *rest), kwargs)


def _shortcut(name: str, by_value: bool, otherwise: Handler) -> Handler:
    """Where no gradient is needed, call the function on the shards and skip the dispatcher.

    The first call with given layouts goes the long way, and shows whether the function is a single
    operator that moves nothing.
    """
    in_place = name.startswith("__i") and name != "__invert__" or name[-1] == "_" != name[-2]
    is_grad_enabled = torch.is_grad_enabled

    def learn(function: Callable, args: Sequence[Any], kwargs: dict, key: tuple) -> Any:
        outer, trace.plans = trace.plans, []
        try:
            result = otherwise(function, args, kwargs)
        finally:
            ran, trace.plans = trace.plans, outer and [*outer, None]
        plain = [t for t in tensors_in(args, kwargs) if type(t) is not DTensor]
        direct = len(ran) == 1 and ran[0] and ran[0].is_direct and "out" not in kwargs
        usable = direct and type(result) is DTensor and not any(t.ndim for t in plain)
        remember(key, usable and bool(ran[0].written) == in_place and result._layout)
        return result

    def handler(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (
            (is_grad_enabled() and any_requires_grad(*args, **kwargs))
            or dispatch_mode_count()
            or in_forward_ad()
            or (in_place and live_mirrors)
        ):
            return otherwise(function, args, kwargs)
        parts: list = [handler]
        shards = unwrap(args, parts, by_value)
        shard_kwargs = kwargs
        if kwargs:
            parts += kwargs
            shard_kwargs = dict(zip(kwargs, unwrap(kwargs.values(), parts, by_value), strict=True))
        key = tuple(parts)
        try:
            layout = plans[key]
        except KeyError:
            return learn(function, args, kwargs, key)
        except TypeError:
            layout = None
        if not layout:
            return otherwise(function, args, kwargs)
        local = function(*shards, **shard_kwargs)
        if in_place:
            increment_version(args[:1])
            return args[0]
        return wrap(local.contiguous() if layout.order is None else arranged(local, layout), layout)

    return handler


def _as_method(function: Callable, handler: Handler) -> Callable:
    return lambda *args, **kwargs: handler(function, args, kwargs)


def _install_shortcuts(names: str, by_value: bool) -> None:
    for name in names.split():
        for home in (torch, Tensor, functional):
            for spelling in (name, f"{name}_", f"__{name}__", f"__i{name}__", f"__r{name}__"):
                function = getattr(home, spelling, None)
                if function is not None and function not in handlers:
                    handlers[function] = _shortcut(spelling, by_value, call_through)


handlers.update(dict.fromkeys(fused.FUSED, _run_fused))
handlers[torch.tensor_split] = handlers[Tensor.tensor_split] = _run_tensor_split
handlers[functional.embedding] = _run_embedding
handlers.update(
    dict.fromkeys((Tensor.backward, torch.autograd.backward, torch.autograd.grad), _run_backward)
)
_install_shortcuts(
    """
    add sub mul div truediv pow neg abs sqrt rsqrt exp log sin cos tanh sigmoid reciprocal sign
    addcmul addcdiv lerp clamp clamp_min clamp_max maximum minimum where masked_fill relu gelu silu
    eq ne lt le gt ge copy zero fill clone
    """,
    by_value=False,
)
_install_shortcuts("mm bmm addmm sum mean amax softmax log_softmax cat stack", by_value=True)


def _torch_function(
    cls: type, function: Callable, types: Any, args: Sequence[Any] = (), kwargs: dict | None = None
) -> Any:
    return handlers.get(function, call_through)(function, args, kwargs or {})


DTensor.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment]
