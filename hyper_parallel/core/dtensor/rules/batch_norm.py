"""Batch normalisation. Statistics over a sharded batch are summed across the ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..signature import Call, Signature, rule
from .statistics import reduced, widened


def _by_channel(values: Tensor | None, like: Tensor, otherwise: float = 1) -> Any:
    return otherwise if values is None else values.view(-1, *[1] * (like.ndim - 2))


def _channel_sums(*terms: Tensor) -> tuple[Tensor, ...]:
    """Several sums over all but the channels, in one all-reduce per axis."""
    return reduced(torch.stack([term.sum([0, *range(2, term.ndim)]) for term in terms])).unbind()


def _forward(x: Tensor, weight: Any, bias: Any, *state: Any) -> tuple[Tensor, Tensor, Tensor]:
    running_mean, running_variance, training, momentum, eps = state
    wide, count = widened(x), x.numel() // x.shape[1]
    mean = _channel_sums(wide)[0] / count if training else running_mean
    centred = wide - _by_channel(mean, x)
    variance = _channel_sums(centred * centred)[0] / count if training else running_variance
    if training and running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_variance.lerp_((variance * count / (count - 1)).to(running_mean.dtype), momentum)
    scale = (variance + eps).rsqrt()
    output = centred * _by_channel(scale if weight is None else scale * weight, x)
    output = (output + _by_channel(bias, x, 0)).to(x.dtype)
    output = output if x.ndim > 3 else output.contiguous()
    if not training and x.device.type == "cpu":
        return output, mean.new_empty(0), mean.new_empty(0)
    return output, mean.clone(), scale


def _backward(grad: Tensor, x: Tensor, weight: Any, *state: Any) -> tuple[Tensor | None, ...]:
    running_mean, running_variance, mean, scale, training, eps, wanted = state
    if not training:
        mean, scale = running_mean, (running_variance + eps).rsqrt()
    normal = (x - _by_channel(mean, x)) * _by_channel(scale, x)
    grad = grad.to(normal.dtype)
    total, weighted = _channel_sums(grad, grad * normal)
    if training:
        count = x.numel() // x.shape[1]
        grad = grad - _by_channel(total / count, x) - normal * _by_channel(weighted / count, x)
    grad = (grad * _by_channel(scale if weight is None else scale * weight, x)).to(x.dtype)
    return tuple(
        g if asked else None for g, asked in zip((grad, weighted, total), wanted, strict=True)
    )


@rule("""
    native_batch_norm native_batch_norm_backward cudnn_batch_norm miopen_batch_norm
    batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts
""")
def _batch_norm(call: Call) -> Signature | Callable:
    backward = call.name.endswith("backward")
    if call.name.startswith("native") and call.input.layout.cuts and call.input.layout.numel:
        return _backward if backward else _forward
    # The running statistics are written, though the schemas do not say so.
    updates = not backward and call.get("training", True)
    return Signature([], writes=[call.running_mean, call.running_var] if updates else [])
