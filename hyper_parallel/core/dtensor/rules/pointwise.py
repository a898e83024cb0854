"""Operators that work element by element, and those that make a tensor like another."""

from collections.abc import Callable
from typing import Any

import torch

from ..placements import REPLICATE, Shard
from ..signature import (
    Call,
    Chosen,
    Operand,
    Option,
    Signature,
    broadcast_shape,
    labelled,
    local_size,
    rule,
)


def _widens(source: Operand, dtype: torch.dtype | None) -> bool:
    """Rounding each term of a sum is worse than rounding the sum."""
    return torch.promote_types(source.dtype, dtype or source.dtype) is (dtype or source.dtype)


def _partial_passes(call: Call) -> dict[str, Any]:
    name, tensors = call.name.removeprefix("_foreach_"), call.tensors
    if name in ("add", "sub", "rsub", "complex") and len(tensors) == 2:
        return {"linear": [tensors]}
    if name == "mul":
        return {"linear": [[tensor] for tensor in tensors]}
    if name == "div" and isinstance(call.self, (Operand, list)) and not call.get("rounding_mode"):
        return {"linear": [tensors[:1]]}
    if name in ("neg", "zero", "conj_physical", "_conj_physical"):
        return {"linear": [tensors]}
    if name == "where" and len(tensors) == 3:
        return {"selects": tensors[1:]}
    if name == "copy" and _widens(tensors[1], tensors[0].dtype):
        return {"selects": tensors}
    if name in ("clone", "_to_copy", "_pin_memory"):
        if call.get("dtype") in (None, call.self.dtype):
            return {"selects": tensors}
        return {"linear": [tensors] if _widens(call.self, call.dtype) else []}
    return {}


# Those that torch tags as pointwise come here too, unnamed.
@rule("""
    _to_copy _pin_memory copy fill zero complex polar floor_divide conj_physical _add_relu
    __lshift__ __rshift__ masked_fill rsub hardswish _prelu_kernel _prelu_kernel_backward
    elu_backward hardshrink_backward hardsigmoid_backward hardswish_backward hardtanh_backward
    leaky_relu_backward softplus_backward softshrink_backward silu_backward mish_backward
    rrelu_with_noise_backward
""")
def elementwise(call: Call, **fields: Any) -> Signature:
    """It must not look at the values of numbers: its plans are found by their types alone."""
    shape = broadcast_shape(tensor.shape for tensor in call.tensors)
    if any(tensor.layout.is_partial for tensor in call.tensors):
        fields.update(_partial_passes(call))
    fields.setdefault("takes_empty", True)
    return labelled(
        call,
        {tensor: tensor.broadcast(shape) for tensor in call.tensors},
        fields.pop("outputs", [range(len(shape))]),
        meta=call.get("memory_format") not in (None, torch.preserve_format),
        keeps_order=True,
        **fields,
    )


def unread(call: Call, keeps_shards: bool = True, **fields: Any) -> Signature:
    """The input gives only a shape, so it never moves."""
    tensor = call.self
    current = dict.fromkeys(Shard(p.dim) if isinstance(p, Shard) else p for p in tensor.placements)
    rest = (REPLICATE,) * (len(call.tensors) - 1)
    options = [
        Option((p, *rest), (p,), (tensor.shape[p.dim],))
        if isinstance(p, Shard) and keeps_shards
        else Option((p, *rest), (REPLICATE,))
        for p in current
    ]
    return Signature(options, takes_empty=True, keeps_order=True, **fields)


@rule("empty_like zeros_like ones_like full_like")
def _like(call: Call) -> Signature:
    return unread(call, meta=call.memory_format not in (None, torch.preserve_format))


@rule("new_empty new_zeros new_ones new_full")
def _new(call: Call) -> Signature:
    same = tuple(call.size) == call.self.shape
    return unread(call, same, meta=True, local_arguments=local_size("size"))


@rule("new_empty_strided")
def _new_strided(call: Call) -> Signature:
    def kernel(op: Callable, chosen: Chosen) -> Callable:
        if not chosen.outputs[0].cuts:
            return op
        shape = chosen.outputs[0].local_shape
        return lambda tensor, size, stride, **options: torch.ops.aten.new_empty(
            tensor, shape, **options
        )

    same = tuple(call.size) == call.self.shape
    signature = unread(call, same, meta=True, kernel=kernel)
    # Autograd copies a gradient into this before it keeps it, which must not reduce a Partial.
    signature.options[:0] = [
        Option((p,), (p,)) for p in call.self.placements if same and p.is_partial()
    ]
    return signature


@rule("log_sigmoid_forward")
def _log_sigmoid(call: Call) -> Callable:
    # The second output is a scratch buffer whose shape differs by device.
    def compute(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        buffer = x.abs().neg().exp()
        return (x.clamp(max=0) - buffer.log1p()).contiguous(), buffer

    return compute


@rule("log_sigmoid_backward")
def _log_sigmoid_backward(call: Call) -> Callable:
    return lambda grad, x, buffer: grad * x.neg().sigmoid()
