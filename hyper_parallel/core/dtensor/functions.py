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
    call_without_torch_function,
    in_forward_ad,
    is_torch_function_on,
    no_torch_function,
    schema_of,
    skipping_override_check,
)

from . import foreach, fused
from .dtensor import DTensor
from .mixing import admit_plain_tensors, has_plain_tensor
from .rules.pointwise import elementwise
from .schema import map_tensors, tensors_in
from .shortcut import Handler, shortcut
from .signature import rules
from .special import compute_into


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
    """torch's own backward would make the gradient of the whole vocabulary on every rank."""
    indices, weight = args
    padding, rows = kwargs["padding_idx"], weight.shape[0]
    cut = isinstance(weight, DTensor) and 0 in weight._layout.cuts
    if not cut or kwargs["max_norm"] is not None or not -rows <= (padding or 0) < rows:
        return call_through(function, args, kwargs)
    options = -1 if padding is None else padding % rows, kwargs["scale_grad_by_freq"]
    return _run_fused(torch.embedding, (weight, indices, *options, kwargs["sparse"]), {})


def _run_tensor_split(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """torch reads the indices straight from memory."""
    rest, kwargs = map_tensors(lambda indices: indices.tolist(), args[1:], kwargs)
    return call_through(function, (*args[:1], *rest), kwargs)


# Functions that pass their arguments on to an operator of another name.
_OPERATORS = {
    "softmax": "_softmax",
    "log_softmax": "_log_softmax",
    "layer_norm": "native_layer_norm",
    "norm": "linalg_vector_norm",
    **dict.fromkeys(("to", "float", "double", "half", "bfloat16"), "_to_copy"),
    **dict.fromkeys(("__add__", "__radd__", "__iadd__"), "add"),
    **dict.fromkeys(("__sub__", "__isub__"), "sub"),
    **dict.fromkeys(("__mul__", "__rmul__", "__imul__"), "mul"),
    **dict.fromkeys(("__truediv__", "__itruediv__"), "div"),
    **{f"__{name}__": name for name in ("rsub", "neg", "lt", "le", "gt", "ge")},
}


def _make_handler(function: Callable) -> Handler:
    built_in = isinstance(function, (types.BuiltinFunctionType, types.MethodDescriptorType))
    modules = (functional.__name__, "torch._tensor")
    if not built_in and getattr(function, "__module__", None) not in modules:
        return call_through
    name = _OPERATORS.get(function.__name__, function.__name__.removesuffix("_"))
    if foreach.is_foreach(name):
        return functools.partial(foreach.call_function, call_through)
    packet = getattr(torch.ops.aten, name, None) if name[0] != "_" or name in rules else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    # A packet may hold TorchScript's operators on lists too, which can look like views.
    if any(op.is_view and str(schema_of(op).arguments[0].type) == "Tensor" for op in overloads):
        return call_through
    if name in rules:
        return shortcut(name, rules[name] is not elementwise, call_through)
    if any(torch.Tag.pointwise in overload.tags for overload in overloads):
        return shortcut(name, False, call_through)
    return call_through


handlers: dict[Any, Handler] = {
    **dict.fromkeys(fused.FUSED, _run_fused),
    **{function: shortcut("mm", True, _run_matmul) for function in fused.MATMULS},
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


def _direct(function: Callable) -> Callable:
    """A method that goes straight to its handler. torch's way there costs as much as an `add`."""
    handler = handler_for(function)

    @functools.wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        if is_torch_function_on():
            return handler(function, args, kwargs)
        return function(*args, **kwargs)

    return method


DTensor.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment]

_COMMON_METHODS = """
    __getitem__ __matmul__ __pow__ add_ mul_ div_ lerp_ addcmul_ addcdiv_ copy_ zero_ sqrt pow sum
    mean clone detach contiguous is_contiguous stride view reshape flatten t transpose permute
    unsqueeze squeeze expand chunk masked_fill softmax to float
"""
for _name in [*_COMMON_METHODS.split(), *(name for name in _OPERATORS if name.startswith("__"))]:
    setattr(DTensor, _name, _direct(getattr(Tensor, _name)))
