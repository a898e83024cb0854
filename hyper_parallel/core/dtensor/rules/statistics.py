"""Reductions that no Partial describes. Over a sharded dim, the ranks exchange small summaries."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..layout import Layout, chunk_span
from ..placements import REPLICATE, Shard, without_partial
from ..route import move
from ..signature import Call, Chosen, Option, Signature, rule
from .pointwise import elementwise
from .reduction import along, extreme, reduced_dims, reduction


def reduced(tensor: Any) -> Any:
    return tensor.redistribute(placements=without_partial(tensor.placements))


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _crosses_shards(call: Call) -> bool:
    layout = call.self.layout
    usual = call.self.dtype.is_floating_point and layout.numel and not layout.is_partial
    return bool(usual and reduced_dims(call) & layout.cuts.keys())


@rule("var std var_mean std_mean")
def _variance(call: Call) -> Signature | Callable:
    dims = sorted(reduced_dims(call))
    correction = 1 if call.get("correction") is None else call.correction
    freedom = math.prod(call.self.shape[dim] for dim in dims) - correction
    if freedom <= 0 or not _crosses_shards(call):
        return reduction(call)

    def compute(x: Tensor, *_: Any, **__: Any) -> Any:
        wide = widened(x)
        mean = reduced(wide.mean(dims, keepdim=True))
        spread = reduced((wide - mean).square().sum(dims, call.keepdim)) / freedom
        spread = (spread.sqrt() if "std" in call.name else spread).to(x.dtype)
        if call.outputs == 1:
            return spread
        return spread, (mean if call.keepdim else mean.squeeze(dims)).to(x.dtype, copy=True)

    return compute


@rule("logsumexp")
def _logsumexp(call: Call) -> Signature | Callable:
    if not _crosses_shards(call):
        return reduction(call)

    def compute(x: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
        wide = widened(x)
        peak = reduced(wide.amax(dims, keepdim=True)).nan_to_num(0, 0, 0)
        total = reduced((wide - peak).exp().sum(dims, keepdim)).log()
        return (total + (peak if keepdim else peak.squeeze(dims))).to(x.dtype)

    return compute


def _gather_candidates(values: Tensor, indices: Tensor, layout: Layout, dim: int) -> list[Tensor]:
    """All ranks' values and global indices along `dim`. They travel together, as bytes."""
    pair = values, indices + layout.offset[dim]
    parts = [t.flatten().clone().view(torch.uint8).view(*t.shape, t.itemsize) for t in pair]
    shape = [*layout.shape, sum(t.itemsize for t in pair)]
    shape[dim] = values.shape[dim] * layout.shard_count(dim)
    source = layout.grid.layout(layout.placements, tuple(shape))
    target = source.placed(tuple(REPLICATE if p.is_shard(dim) else p for p in layout.placements))
    parts = move(torch.cat(parts, -1), source, target).split([t.itemsize for t in pair], -1)
    return [
        part.flatten().clone().view(t.dtype).view(part.shape[:-1])
        for part, t in zip(parts, pair, strict=True)
    ]


def _best_of_each_rank(call: Call, signature: Signature, count: int, best: Callable) -> Signature:
    """`best` gives `count` values and their indices along the dim: of a shard, then of those."""
    tensor, dim = call.self, call.self.wrap_dim(call.dim)
    if dim not in tensor.layout.cuts or not tensor.layout.numel:
        return signature
    lengths = {tensor.shape[dim]}
    for axis in tensor.layout.cuts[dim]:
        ranks = tensor.layout.grid.sizes[axis]
        lengths = {chunk_span(n, ranks, index)[1] for n in lengths for index in range(ranks)}
    if not 0 < count <= min(lengths):
        return signature

    def kernel(op: Callable, chosen: Chosen) -> Callable:
        layout = chosen.inputs[tensor]

        def pick(local: Tensor, *_: Any) -> Any:
            values, indices = best(local, dim)
            values, indices = _gather_candidates(values, indices, layout, dim)
            values, among = best(values, dim)
            pair = values, indices.gather(dim, among)
            if not call.get("keepdim", True):
                pair = pair[0].squeeze(dim), pair[1].squeeze(dim)
            return pair if call.outputs > 1 else pair[1]

        return pick if dim in layout.cuts else op

    signature.options.append(Option((Shard(dim),), (REPLICATE,)))
    signature.kernel = kernel
    return signature


@rule("max min argmax argmin")
def _extreme_and_index(call: Call) -> Signature:
    if "other" in call.arguments:
        return elementwise(call)
    if call.get("dim") is None:
        return reduction(call) if "arg" in call.name else extreme(call)
    best = torch.max if "max" in call.name else torch.min
    return _best_of_each_rank(call, reduction(call), 1, lambda x, dim: best(x, dim, keepdim=True))


@rule("topk")
def _topk(call: Call) -> Signature:
    k, largest = call.k, call.largest
    if not call.sorted:
        return along(call)
    return _best_of_each_rank(call, along(call), k, lambda x, dim: x.topk(k, dim, largest))
