"""Cross-entropy on logits whose classes are sharded, without gathering them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.core.dtensor import DTensor, Placement, Shard, functions, implicit_replication
from hyper_parallel.core.dtensor.dtensor import cross
from hyper_parallel.core.dtensor.layout import Layout, gradient_layout
from hyper_parallel.core.dtensor.placements import MAX, REPLICATE, SUM
from hyper_parallel.core.dtensor.route import move
from hyper_parallel.core.dtensor.rules.indexing import look_up
from hyper_parallel.core.dtensor.rules.statistics import widened


@functools.lru_cache(maxsize=256)
def _per_sample(layout: Layout, dim: int, classes: Placement, *extra: int) -> Layout:
    """The layout without the class dim, whose axes become `classes`, and with `extra` dims."""

    def placed(p: Placement) -> Placement:
        if not isinstance(p, Shard):
            return p
        return classes if p.dim == dim else type(p)(p.dim - (p.dim > dim))

    shape = (*layout.shape[:dim], *layout.shape[dim + 1 :], *extra)
    return layout.grid.layout(tuple(map(placed, layout.placements)), shape)


def _add_up(local: Tensor, terms: Layout, gradient: Layout | None = None) -> Tensor:
    return cross(local, terms, gradient_layout(terms), None, gradient, to_plain=True)


def _local(scores: DTensor) -> tuple[Tensor, Layout]:
    """This rank's scores, in float32 or wider."""
    layout = gradient_layout(scores._layout)
    local = cross(scores, scores._layout, layout, to_plain=True)
    return widened(local), layout


def _shifted(local: Tensor, layout: Layout, dim: int) -> Tensor:
    """The scores less each sample's greatest, so that their exponentials do not overflow."""
    terms = _per_sample(layout, dim, MAX)
    if local.shape[dim]:
        peaks = local.detach().amax(dim)
    else:
        peaks = local.new_full(terms.local_shape, -torch.inf)
    return local - move(peaks, terms, gradient_layout(terms)).unsqueeze(dim)


def _shards_dim(scores: Any, dim: Any) -> bool:
    if not isinstance(scores, DTensor) or not isinstance(dim, int) or not scores.numel():
        return False
    layout = scores._layout
    return (
        bool(layout.grid.axes)
        and -layout.ndim <= dim < layout.ndim
        and dim % layout.ndim in layout.cuts
    )


def _log_softmax(input: Any, dim: Any = None, dtype: Any = None, **_: Any) -> Tensor | None:
    if not _shards_dim(input, dim):
        return None
    input, dim = input.to(dtype or input.dtype), dim % input.ndim
    local, layout = _local(input)
    shifted, terms = _shifted(local, layout, dim), _per_sample(layout, dim, SUM)
    total = _add_up(shifted.exp().sum(dim), terms, gradient=terms)
    result = shifted - total.log().unsqueeze(dim)
    return cross(result.to(input.dtype).contiguous(), layout, layout)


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
    local, layout = _local(input)
    samples = _per_sample(layout, dim, REPLICATE)
    if target.shape != samples.shape:
        raise ValueError(
            f"scores of shape {list(layout.shape)} need a target of shape {list(samples.shape)}, "
            f"not {list(target.shape)}"
        )
    if isinstance(target, DTensor):
        target = target.redistribute(layout.mesh, samples.placements).to_local()
    else:
        target = samples.cut(target)
    if weight is None:
        weight = local.new_ones(layout.shape[dim])
    weight = (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach()
    if weight.shape != (layout.shape[dim],):
        raise ValueError(
            f"{layout.shape[dim]} classes need as many weights, not {list(weight.shape)}"
        )
    ignored = target == ignore_index
    target = target.long().masked_fill(ignored, 0)
    if normalise:
        local = _shifted(local, layout, dim)

    # Everything that is summed over the classes travels in one all-reduce.
    indices = target.unsqueeze(dim)
    picked = look_up(local, layout, dim, indices, lambda x, at: x.gather(dim, at), lambda m: m)
    sums = [picked.squeeze(dim)]
    if normalise:
        sums.append(local.exp().sum(dim))
    if label_smoothing:
        own = weight.narrow(0, layout.offset[dim], layout.local_shape[dim])
        sums.append((local.movedim(dim, -1) * own).sum(-1))
    terms = _per_sample(layout, dim, SUM, len(sums))
    picked, *rest = _add_up(torch.stack(sums, -1), terms).unbind(-1)

    log_total = rest[0].log() if normalise else 0
    weights = weight[target].masked_fill(ignored, 0)
    losses = (log_total - picked) * weights
    if label_smoothing:
        spread = (log_total * weight.sum() - rest[1]) / layout.shape[dim]
        losses = (1 - label_smoothing) * losses + label_smoothing * spread
    dtype = losses.dtype if torch.is_autocast_enabled(input.device.type) else input.dtype
    losses, layout = _reduce(losses.masked_fill(ignored, 0), weights, samples, reduction)
    return cross(losses.to(dtype), layout, layout)


def _reduce(
    losses: Tensor, weights: Tensor, samples: Layout, reduction: str
) -> tuple[Tensor, Layout]:
    """This rank's part of the result, and how the parts lie."""
    if reduction == "none":
        return losses.contiguous(), samples
    grid = samples.grid
    terms = tuple(SUM if p.is_shard() else p for p in samples.placements)
    if reduction == "sum":
        return losses.sum(), grid.layout(terms, ())
    total, count = losses.sum(), weights.sum(dtype=losses.dtype)
    if samples.cuts:
        total, count = _add_up(torch.stack([total, count]), grid.layout(terms, (2,)))
    return total / count, grid.layout(grid.replicated, ())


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
