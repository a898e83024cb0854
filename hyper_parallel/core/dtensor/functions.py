"""`DTensor.__torch_function__`: what is seen, or done faster, above the dispatcher."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.core._torch import (
    OpOverload,
    any_requires_grad,
    call_without_torch_function,
    dispatch_mode_count,
    in_forward_ad,
    increment_version,
    no_torch_function,
    skipping_override_check,
)

from . import fused
from .alike import run_foreach
from .dispatch import plans, remember, trace
from .dtensor import DTensor, wrap
from .handlers import compute_into, is_elementwise_on_lists
from .mirror import live_mirrors
from .mixing import admit_plain_tensors, has_plain_tensor
from .plan import arranged
from .rules.pointwise import elementwise
from .schema import map_tensors, tensors_in, unwrap
from .signature import rules

Handler = Callable[[Callable, Sequence[Any], dict[str, Any]], Any]


def call_through(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if has_plain_tensor(args) or (kwargs and has_plain_tensor(kwargs.values())):
        args, kwargs = admit_plain_tensors(function, args, kwargs)
    if kwargs and kwargs.get("out") is not None and not isinstance(function, OpOverload):
        rest = {name: value for name, value in kwargs.items() if name != "out"}
        # Some of torch's composite out= forms lose the write to a subclass, or need plain scratch.
        if tensors_in(args, rest):
            with no_torch_function():
                compute_into(kwargs["out"], function.__name__, function, args, rest)
            return kwargs["out"]
    return call_without_torch_function(function, (), args, kwargs)


def _run_backward(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """With this hook left on, so that checkpointing recomputes along the path that forward took."""
    return skipping_override_check(function)(*args, **kwargs)


def _run_fused(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if has_plain_tensor(args) or (kwargs and has_plain_tensor(kwargs.values())):
        args, kwargs = admit_plain_tensors(function, args, kwargs)
    with no_torch_function():
        plan = not in_forward_ad() and fused.plan_for(function, args, kwargs)
        return plan.run(args, kwargs) if plan else call_through(function, args, kwargs)


def _run_matmul(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    batched = len(args) == 2 and (args[0].ndim > 2 or getattr(args[1], "ndim", 0) > 2)
    return (_run_fused if batched else call_through)(function, args, kwargs)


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

    The first call with given layouts goes the long way. It shows whether the function is just the
    operator `name`, with nothing to move.
    """
    is_grad_enabled = torch.is_grad_enabled

    def learn(function: Callable, args: Sequence[Any], kwargs: dict, key: tuple) -> Any:
        outer, trace.plans = trace.plans, []
        try:
            result = otherwise(function, args, kwargs)
        finally:
            [plan, *others], trace.plans = trace.plans or [None], outer
        usable = (
            plan is not None
            and plan.is_direct
            and plan.operator.name == name
            and not (others or plan.operator.is_view or "out" in kwargs)
            and type(result) is DTensor
            and (plan.written or not result.requires_grad)
            and not any(t.ndim for t in tensors_in(args, kwargs) if type(t) is not DTensor)
            and (not plan.written or (result is args[0] and plan.written == [0]))
        )
        remember(key, (result._layout, bool(plan.written)) if plan and usable else None)
        return result

    def handler(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (
            (is_grad_enabled() and any_requires_grad(*args, **kwargs))
            or dispatch_mode_count()
            or in_forward_ad()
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
            known = plans[key]
        except KeyError:
            return learn(function, args, kwargs, key)
        except TypeError:
            known = None
        if known is None or (known[1] and live_mirrors):
            return otherwise(function, args, kwargs)
        layout, in_place = known
        local = function(*shards, **shard_kwargs)
        if in_place:
            increment_version(args[:1])
            return args[0]
        return wrap(local.contiguous() if layout.order is None else arranged(local, layout), layout)

    return handler


# Functions that pass their arguments on to an operator of another name.
_OPERATORS = {
    "softmax": "_softmax",
    "log_softmax": "_log_softmax",
    "layer_norm": "native_layer_norm",
    **dict.fromkeys(("to", "float", "double", "half", "bfloat16"), "_to_copy"),
}


def _make_handler(function: Callable) -> Handler:
    built_in = isinstance(function, (types.BuiltinFunctionType, types.MethodDescriptorType))
    if not built_in and getattr(function, "__module__", None) != functional.__name__:
        return call_through
    name = function.__name__.removesuffix("_")
    if is_elementwise_on_lists(name):
        return functools.partial(run_foreach, call_through)
    name = _OPERATORS.get(name, name)
    packet = getattr(torch.ops.aten, name, None) if name[0] != "_" or name in rules else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    if any(overload.is_view for overload in overloads):
        return call_through
    if name in rules:
        return _shortcut(name, rules[name] is not elementwise, call_through)
    if any(torch.Tag.pointwise in overload.tags for overload in overloads):
        return _shortcut(name, False, call_through)
    return call_through


handlers: dict[Any, Handler] = {
    **dict.fromkeys(fused.FUSED, _run_fused),
    **{
        f: _shortcut("mm", True, _run_matmul)
        for f in (torch.matmul, Tensor.matmul, Tensor.__matmul__)
    },
    **dict.fromkeys((Tensor.backward, torch.autograd.backward, torch.autograd.grad), _run_backward),
    **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), _run_tensor_split),
    functional.embedding: _run_embedding,
    torch.is_complex: lambda _, args, kwargs: (args or [*kwargs.values()])[0].dtype.is_complex,
}


def handler_for(function: Callable) -> Handler:
    if function not in handlers:
        handlers[function] = _make_handler(function)
    return handlers[function]


def _torch_function(
    cls: type, function: Callable, _: Any, args: Sequence[Any] = (), kwargs: dict | None = None
) -> Any:
    return (handlers.get(function) or handler_for(function))(function, args, kwargs or {})


DTensor.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment]
