"""Picks one of a signature's options for each mesh axis, each axis on its own."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from .layout import Grid, Layout, dense_stride
from .placements import AVG, REPLICATE, SUM, InnerShard, Placement, Shard
from .signature import Operand, Option

# A collective costs as much as moving this many elements, before it moves any.
_LATENCY = 4096


class Choice(NamedTuple):
    """For each axis, an option; `None` is everything replicated."""

    grid: Grid
    options: list[Option | None]

    def input(self, index: int, source: Layout) -> Layout:
        placements = tuple(o.inputs[index] if o else REPLICATE for o in self.options)
        if placements == source.placements:
            return source
        return self.grid.layout(placements, source.shape, dense_stride(source.shape, source.order))

    def placements(self, output: int) -> tuple[Placement, ...]:
        # One placement stands for all the outputs of an operator that returns a list.
        return tuple(
            o.outputs[min(output, len(o.outputs) - 1)] if o else REPLICATE for o in self.options
        )

    def global_shape(self, output: int, local_shape: Sequence[int]) -> tuple[int, ...]:
        shape = list(local_shape)
        for option, placement in zip(self.options, self.placements(output), strict=True):
            if option and isinstance(placement, Shard):
                shape[placement.dim] = option.sizes[0]
        return tuple(shape)


def _cost(old: Placement, new: Placement, numel: int, ranks: int) -> float:
    if old is new:
        return 0
    if old is REPLICATE:
        return 1
    if isinstance(old, Shard):
        return _LATENCY + (numel / ranks if isinstance(new, Shard) else numel + new.is_partial())
    return _LATENCY + (numel if isinstance(new, Shard) else 2 * numel + new.is_partial())


def _commute(first: Option, second: Option | None) -> bool:
    """An output cannot be, say, a sum over one axis and a maximum over another."""
    return second is None or not any(
        a.is_partial() and b.is_partial() and a is not b and {a, b} != {SUM, AVG}
        for a, b in zip(first.outputs, second.outputs, strict=False)
    )


def _as_inner(placements: tuple[Placement, ...]) -> tuple[Placement, ...]:
    return tuple(InnerShard(p.dim) if isinstance(p, Shard) else p for p in placements)


def choose(
    grid: Grid, tensors: Sequence[Operand], options: Sequence[Option], written: Collection[Operand]
) -> Choice:
    """Take the cheapest option that leaves some sharded or partial input where it is."""
    picked: list[Option | None] = []
    final: list[Option | None] = []
    whole = (REPLICATE,) * len(tensors)
    for axis, ranks in enumerate(grid.sizes):
        actual = [tensor.placements[axis] for tensor in tensors]
        current = [Shard(p.dim) if isinstance(p, InnerShard) else p for p in actual]
        best, lowest = None, float("inf")
        for option in (*options, None):
            needed = option.inputs if option else whole
            if option and not _allowed(option, current, picked, grid):
                continue
            cost = 0.0
            for tensor, old, new in zip(tensors, current, needed, strict=True):
                cost += _cost(old, new, tensor.layout.numel, ranks)
                if tensor in written:
                    cost += _cost(new, old, tensor.layout.numel, ranks)
            if cost < lowest:
                best, lowest = option, cost
        picked.append(best)
        if best:
            leader = next(
                a
                for a, c, n in zip(actual, current, best.inputs, strict=True)
                if c is n is not REPLICATE
            )
            if isinstance(leader, InnerShard):
                best = Option(_as_inner(best.inputs), _as_inner(best.outputs), best.sizes)
        final.append(best)
    return Choice(grid, final)


def _allowed(
    option: Option, current: Sequence[Placement], picked: Sequence[Option | None], grid: Grid
) -> bool:
    if not any(
        old is new is not REPLICATE for old, new in zip(current, option.inputs, strict=True)
    ):
        return False
    so_far = [*picked, option]
    counts = [ranks for ranks, other in zip(grid.sizes, so_far, strict=False) if other is option]
    return option.fits(counts) and all(_commute(option, other) for other in picked)
