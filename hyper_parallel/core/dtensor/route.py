"""The steps that take a local shard from one layout to another."""

import functools
from collections.abc import Callable, Iterator
from functools import partial as bind

from torch import Tensor

from . import collectives
from .layout import Layout
from .placements import REPLICATE, Partial

Step = Callable[[Tensor], Tensor]


class _Router:
    """Each dim's axes are a stack: only the last cut can be undone, and a new one goes on top.

    Steps that shrink the shard come first, so that the later ones move less.
    """

    def __init__(self, source: Layout, target: Layout) -> None:
        self.source, self.target, self.axes = source, target, source.grid.axes
        self.cuts, self.goal = self._real_cuts(source), self._real_cuts(target)
        self.pending = {
            index: placement
            for index, placement in enumerate(source.placements)
            if isinstance(placement, Partial)
            and placement is not target.placements[index]
            and self.axes[index].size > 1
        }

    def _real_cuts(self, layout: Layout) -> dict[int, list[int]]:
        return {
            dim: [index for index in layout.cuts.get(dim, ()) if self.axes[index].size > 1]
            for dim in {**self.source.cuts, **self.target.cuts}
        }

    def steps(self) -> Iterator[Step]:
        while self.pending or self.cuts != self.goal:
            yield self._next_step()
        pairs = zip(self.axes, self.source.placements, self.target.placements, strict=True)
        for axis, old, new in pairs:
            if isinstance(new, Partial) and new is not old and axis.size > 1:
                yield bind(collectives.make_term, axis=axis, partial=new)

    def _next_step(self) -> Step:
        to_cut, to_join = {}, {}
        for dim, axes in self.cuts.items():
            if axes != self.goal[dim][: len(axes)]:
                to_join[axes[-1]] = dim
            elif axes != self.goal[dim]:
                to_cut[self.goal[dim][len(axes)]] = dim
        busy = {index for axes in self.cuts.values() for index in axes}
        for index in sorted(to_cut.keys() - busy, key=lambda index: index in self.pending):
            axis, dim = self.axes[index], to_cut[index]
            self.cuts[dim].append(index)
            if index not in self.pending:
                return bind(collectives.take_chunk, axis=axis, dim=dim)
            partial = self.pending.pop(index)
            return bind(collectives.reduce_scatter, axis=axis, partial=partial, dim=dim)
        for index in sorted(to_cut.keys() & to_join.keys()):
            joined, split = to_join[index], to_cut[index]
            size = self._join(joined)
            self.cuts[split].append(index)
            axis = self.axes[index]
            return bind(collectives.all_to_all, axis=axis, joined=joined, size=size, split=split)
        for index in self.pending:
            if not self.target.placements[index].is_shard():
                partial = self.pending.pop(index)
                return bind(collectives.all_reduce, axis=self.axes[index], partial=partial)
        index = min(to_join, key=lambda index: self.target.placements[index] is not REPLICATE)
        dim = to_join[index]
        return bind(collectives.all_gather, axis=self.axes[index], dim=dim, size=self._join(dim))

    def _join(self, dim: int) -> int:
        self.cuts[dim].pop()
        return self.source.block(self.cuts)[0][dim]


@functools.lru_cache(maxsize=4096)
def route(source: Layout, target: Layout) -> tuple[Step, ...]:
    if source.placements == target.placements or not source.grid.axes:
        return ()
    if not source.numel:
        return (lambda local: local.new_empty(target.local_shape),)
    return tuple(_Router(source, target).steps())


def move(local: Tensor, source: Layout, target: Layout) -> Tensor:
    """This rank's shard under `target`, without autograd. It is `local` itself if nothing moves."""
    steps = () if source is target else route(source, target)
    # Below the dispatcher, only a copy heeds these flags.
    if steps and (local.is_conj() or local.is_neg()):
        local = local.clone()
    for step in steps:
        local = step(local)
    return local
