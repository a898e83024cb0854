"""Find the part of the reference's activations that one rank's activation stands for.

A rank may hold some rows (data parallelism, microbatches) and a block of any other dim (tensor
and sequence parallelism), and a plain tensor does not say which. The nearest part is taken.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn.functional import normalize

from hyper_parallel.testing.numerics.tensors import distance, finite, norm


class Activation(NamedTuple):
    value: torch.Tensor
    gradient: torch.Tensor | None


def _blocks(part: torch.Size, whole: torch.Size) -> Iterator[tuple[slice, ...]]:
    """Where `chunk` or `tensor_split` can put a block of `part`'s size, in the dims after 0."""
    choices = []
    for size, total in zip(part[1:], whole[1:], strict=True):
        starts = range(0, total - size + 1, size)
        both_ends = sorted({*starts, *(total - size - start for start in starts)})
        choices.append([slice(start, start + size) for start in both_ends])
    return ((slice(None), *block) for block in itertools.product(*choices))


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return finite(tensor.reshape(len(tensor), -1))


def _direction(tensor: torch.Tensor) -> torch.Tensor:
    return normalize(_rows(tensor), dim=1, eps=1e-300)


def _nearest_rows(part: Activation, pool: Activation, rtol: float) -> torch.Tensor:
    """For each row of `part`, its row in `pool`. Gradients decide between equal values."""
    rows = _rows(part.value)
    costs = torch.cdist(rows, _rows(pool.value))
    if part.gradient is not None and pool.gradient is not None:
        slack = max(rtol, 1e-6) * rows.norm(dim=1, keepdim=True)
        tied = costs <= costs.amin(dim=1, keepdim=True) + slack
        angles = torch.cdist(_direction(part.gradient), _direction(pool.gradient))
        costs = angles.masked_fill(~tied, math.inf)
    return costs.argmin(dim=1)


def _take(whole: Activation, index: tuple[slice, ...] | torch.Tensor) -> Activation:
    return Activation(whole.value[index], None if whole.gradient is None else whole.gradient[index])


def _pools(calls: list[Activation]) -> Iterator[Activation]:
    """The rows of all the calls, joined where their other dims agree."""
    alike: dict[tuple[torch.Size, bool], list[Activation]] = {}
    for call in calls:
        alike.setdefault((call.value.shape[1:], call.gradient is None), []).append(call)
    for group in alike.values():
        gradients = [call.gradient for call in group if call.gradient is not None]
        values = torch.cat([call.value for call in group])
        yield Activation(values, torch.cat(gradients) if gradients else None)


def counterpart(
    part: Activation, calls: list[Activation], rtol: float, in_order: bool
) -> Activation:
    """The piece of `calls` nearest to `part`, or the first call if none has room for it.

    `in_order` says that there is one call, whose rows must keep their order if all are there.
    """
    shape = part.value.shape
    fitting = [
        call
        for call in calls
        if call.value.dim() == len(shape)
        and call.value.numel()
        and all(size <= total for size, total in zip(shape[1:], call.value.shape[1:], strict=True))
    ]
    candidates = fitting if not shape else []
    for pool in _pools(fitting) if shape else ():
        for block in _blocks(shape, pool.value.shape):
            piece = _take(pool, block)
            if not (in_order and len(piece.value) == shape[0]):
                piece = _take(piece, _nearest_rows(part, piece, rtol))
            candidates.append(piece)

    def cost(candidate: Activation) -> tuple[float, float]:
        error = max(distance(part.value, candidate.value), rtol * norm(part.value))
        if part.gradient is None or candidate.gradient is None:
            return error, 2.0
        first, second = (g.reshape(1, -1) for g in (part.gradient, candidate.gradient))
        return error, distance(_direction(first), _direction(second))

    return min(candidates, key=cost, default=calls[0])
