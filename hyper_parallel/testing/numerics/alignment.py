"""Find the part of the reference's activations that one rank's activation stands for.

A rank may hold some rows (data parallelism, microbatches) and a block of any other dim (tensor
and sequence parallelism), and a plain tensor does not say which. The nearest part is taken.

Rows of one or two numbers cannot be told apart by their values. So they must be the rows that a
wider output stood for, or a run of neighbours. Each takes its nearest only if no output is wider.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.nn.functional import normalize

from hyper_parallel.testing.numerics.tensors import distance, finite

_NARROW = 2


class Activation(NamedTuple):
    value: torch.Tensor
    gradient: torch.Tensor | None

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Activation":
        gradient = None if self.gradient is None else change(self.gradient)
        return Activation(change(self.value), gradient)

    def take(self, index: tuple[slice, ...] | torch.Tensor | None) -> "Activation":
        return self.map(lambda tensor: tensor[index])

    def swap(self, dim: int) -> "Activation":
        """With `dim` and dim 0 exchanged."""
        return self.map(lambda tensor: tensor.transpose(0, dim))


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


def _pools(calls: list[Activation]) -> Iterator[Activation]:
    """The rows of all the calls, joined where their other dims agree."""
    alike: dict[tuple[torch.Size, bool], list[Activation]] = {}
    for call in calls:
        alike.setdefault((call.value.shape[1:], call.gradient is None), []).append(call)
    for group in alike.values():
        gradients = [call.gradient for call in group if call.gradient is not None]
        values = torch.cat([call.value for call in group])
        yield Activation(values, torch.cat(gradients) if gradients else None)


def _angle(part: Activation, candidate: Activation) -> float:
    """Between their gradients, whose scales may differ."""
    if part.gradient is None:
        return 0.0
    if candidate.gradient is None:
        return 2.0
    return distance(_direction(part.gradient[None]), _direction(candidate.gradient[None]))


class Aligner:
    """For one call of each module: it remembers which rows that call was given."""

    def __init__(self, rtol: float) -> None:
        self.rtol = rtol
        # By the two numbers of rows. Equal rows in one output can leave several choices.
        self._known: dict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)

    def counterpart(
        self, part: Activation, calls: list[Activation], allowed: float, in_order: bool
    ) -> Activation:
        """The piece of `calls` nearest to `part`, or the first call if none has room for it.

        Among values within `allowed`, gradients decide. `in_order` says that there is one call,
        whose rows must keep their order if all are there.
        """
        least, best, rows = (math.inf, math.inf, math.inf), calls[0], {}
        for candidate, its_rows in self._candidates(part, calls, in_order):
            error = distance(part.value, candidate.value)
            cost = max(error, allowed), _angle(part, candidate), error
            if cost < least:
                least, best, rows = cost, candidate, its_rows
            if error <= allowed and cost[1] <= self.rtol:
                break
        for counts, chosen in rows.items():
            wide = part.value.numel() > _NARROW * len(chosen)
            if wide and least[0] <= allowed and not any(map(chosen.equal, self._known[counts])):
                self._known[counts].append(chosen)
        return best

    def _candidates(
        self, part: Activation, calls: list[Activation], in_order: bool
    ) -> Iterator[tuple[Activation, dict[tuple[int, int], torch.Tensor]]]:
        shape = part.value.shape
        calls = [c for c in calls if c.value.dim() == len(shape) and c.value.numel()]
        if not shape:
            yield from ((call, {}) for call in calls)
            return
        # The samples need not be on dim 0: torch's attention and recurrent layers use dim 1.
        cut = [
            d for d in range(1, len(shape) - 1) if any(c.value.size(d) > shape[d] for c in calls)
        ]
        for dim in (0, *cut):
            ours = part.swap(dim)
            for piece in _pieces(ours.value.shape, [call.swap(dim) for call in calls]):
                counts = len(ours.value), len(piece.value)
                if in_order and counts[0] == counts[1]:
                    yield piece.swap(dim), {}
                    continue
                for rows in self._row_choices(ours, piece):
                    yield piece.take(rows).swap(dim), {counts: rows}

    def _row_choices(self, part: Activation, pool: Activation) -> Iterator[torch.Tensor]:
        count, total = len(part.value), len(pool.value)
        yield from (known := self._known[count, total])
        for skipped in sorted({0, total % count}) if count <= total else ():
            runs = torch.arange(total - total % count, device="cpu").view(-1, count) + skipped
            yield runs[_nearest_rows(part.take(None), pool.take(runs), self.rtol)[0]]
        if not known or part.value.numel() > _NARROW * count:
            yield _nearest_rows(part, pool, self.rtol)


def _pieces(shape: torch.Size, calls: list[Activation]) -> Iterator[Activation]:
    """Each block of the calls that has `shape` in the dims after 0."""
    for pool in _pools(calls):
        if all(size <= total for size, total in zip(shape[1:], pool.value.shape[1:], strict=True)):
            yield from map(pool.take, _blocks(shape, pool.value.shape))
