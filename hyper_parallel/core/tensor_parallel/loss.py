"""Cross-entropy on logits whose classes are sharded, without gathering them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.core.dtensor import DTensor, Shard, functions, implicit_replication
from hyper_parallel.core.dtensor.dtensor import cross
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.placements import REPLICATE, SUM, without_partial
from hyper_parallel.core.dtensor.rules.indexing import look_up


def _reduced(tensor: Any) -> Any:
    return tensor.redistribute(placements=without_partial(tensor.placements))


def _shifted(scores: Tensor, dim: int) -> Any:
    wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return wide - _reduced(wide.detach().amax(dim, keepdim=True))


def _shards_dim(scores: Any, dim: Any) -> bool:
    if not isinstance(scores, DTensor) or not isinstance(dim, int) or not scores.numel():
        return False
    return -scores.ndim <= dim < scores.ndim and dim % scores.ndim in scores._layout.cuts


def _log_softmax(input: Any, dim: Any = None, dtype: Any = None, **_: Any) -> Tensor | None:
    if not _shards_dim(input, dim):
        return None
    shifted = _shifted(input.to(dtype or input.dtype), dim)
    return (shifted - _reduced(shifted.exp().sum(dim, keepdim=True)).log()).to(dtype or input.dtype)


def _per_sample(layout: Layout, dim: int, classes: Any) -> Layout:
    """The layout without the class dim, whose axes become `classes`."""
    placements = [
        REPLICATE
        if not isinstance(p, Shard)
        else classes
        if p.dim == dim
        else type(p)(p.dim - (p.dim > dim))
        for p in layout.placements
    ]
    return layout.grid.layout(tuple(placements), (*layout.shape[:dim], *layout.shape[dim + 1 :]))


def _joined(tensor: Tensor, like: Layout) -> Any:
    return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, like.mesh)


def _loss(
    normalise: bool,
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    dim = min(input.ndim - 1, 1)
    usual = (size_average, reduce) == (None, None) and reduction in ("none", "mean", "sum")
    if not (usual and _shards_dim(input, dim)) or target.is_floating_point():
        return None
    scores = _shifted(_reduced(input), dim) if normalise else _reduced(input)
    layout, local = scores._layout, scores.to_local()
    samples, terms = _per_sample(layout, dim, REPLICATE), _per_sample(layout, dim, SUM)
    if target.shape != samples.shape:
        raise ValueError(
            f"scores of shape {list(layout.shape)} need a target of shape {list(samples.shape)}, "
            f"not {list(target.shape)}"
        )
    target = _joined(target, layout).redistribute(layout.mesh, samples.placements)
    ignored = target == ignore_index
    target = target.masked_fill(ignored, 0)
    indices = target.to_local().unsqueeze(dim)
    weight = local.new_ones(layout.shape[dim]) if weight is None else weight
    weight = _joined(weight, layout).full_tensor()

    # Everything that is summed over the classes travels in one all-reduce.
    picked = look_up(
        local, layout, dim, indices, lambda x, at: x.gather(dim, at), lambda mask: mask
    )
    sums = [picked.squeeze(dim)]
    if normalise:
        sums.append(local.exp().sum(dim))
    if label_smoothing:
        own = weight.narrow(0, layout.offset[dim], layout.local_shape[dim])
        sums.append((local.movedim(dim, -1) * own).sum(-1))
    picked, *rest = _reduced(torch.stack([cross(term, terms, terms) for term in sums])).unbind()

    log_total = rest[0].log() if normalise else 0
    weights = cross(weight[target.to_local()], samples, samples).masked_fill(ignored, 0)
    losses = (log_total - picked) * weights
    if label_smoothing:
        spread = (log_total * weight.sum() - rest[1]) / layout.shape[dim]
        losses = (1 - label_smoothing) * losses + label_smoothing * spread
    losses = losses.masked_fill(ignored, 0)
    if reduction == "mean":
        total, count = _reduced(
            torch.stack([losses.sum(), weights.sum().to(losses.dtype)])
        ).unbind()
        losses = total / count
    elif reduction == "sum":
        losses = losses.sum()
    return losses if torch.is_autocast_enabled(input.device.type) else losses.to(input.dtype)


def _handler(sharded: Callable[..., Tensor | None]) -> functions.Handler:
    def handler(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = sharded(*args, **kwargs)
        if result is not None:
            return result
        with implicit_replication():
            return functions.call_through(function, args, kwargs)

    return handler


_HANDLERS: dict[Any, functions.Handler] = {
    functional.cross_entropy: _handler(functools.partial(_loss, True)),
    functional.nll_loss: _handler(functools.partial(_loss, False)),
    **dict.fromkeys(
        (functional.log_softmax, torch.log_softmax, Tensor.log_softmax), _handler(_log_softmax)
    ),
}


@contextlib.contextmanager
def loss_parallel() -> Iterator[None]:
    """Inside, `cross_entropy`, `log_softmax` and `nll_loss` leave sharded classes sharded.

    A plain target or weight counts as replicated.
    """
    before = {function: functions.handler_for(function) for function in _HANDLERS}
    functions.handlers.update(_HANDLERS)
    try:
        yield
    finally:
        functions.handlers.update(before)
