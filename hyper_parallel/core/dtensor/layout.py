"""Which part of a tensor this rank holds."""

import functools
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core import _torch

from .placements import (
    REPLICATE,
    InnerShard,
    Partial,
    Placement,
    Shard,
    check_placements,
    without_partial,
)


def chunk_span(size: int, count: int, index: int) -> tuple[int, int]:
    """Start and length of piece `index` when `size` is cut as `torch.chunk(count)` cuts it."""
    width = -(-size // count)
    start = min(width * index, size)
    return start, min(width, size - start)


def dense_stride(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides without gaps, for dims laid out in `order`, outermost first."""
    stride, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        stride[dim] = step
        step *= shape[dim] or 1
    return tuple(stride)


def memory_order(stride: Sequence[int]) -> tuple[int, ...]:
    """The dims from outermost to innermost."""
    return tuple(sorted(range(len(stride)), key=lambda dim: -stride[dim]))


def cutting_axes(placements: Sequence[Placement]) -> dict[int, list[int]]:
    """For each sharded dim, the axes that cut it, in the order in which they cut."""
    cuts: dict[int, list[int]] = {}
    for kind in (Shard, InnerShard):
        for axis, placement in enumerate(placements):
            if isinstance(placement, Shard) and type(placement) is kind:
                cuts.setdefault(placement.dim, []).append(axis)
    return cuts


class Axis(NamedTuple):
    """This rank's line along one mesh axis."""

    size: int
    position: int
    group: dist.ProcessGroup
    # The group's rank at each position. Groups sort their ranks; a mesh need not.
    group_ranks: list[int]
    in_order: bool


class Grid:
    """What is needed of a `DeviceMesh`, looked up once. A rank outside it has no `axes`."""

    def __init__(self, mesh: DeviceMesh, groups: Sequence[dist.ProcessGroup]) -> None:
        self.mesh = mesh
        self.sizes = tuple(mesh.shape)
        ranks = mesh.mesh
        self.identity = (mesh.device_type, ranks.tolist())
        self.replicated = (REPLICATE,) * len(self.sizes)
        self.axes = []
        here: Any = tuple(mesh.get_coordinate() or ())
        for axis, group in enumerate(groups):
            line = ranks[(*here[:axis], slice(None), *here[axis + 1 :])].tolist()
            order = [dist.get_group_rank(group, rank) for rank in line]
            self.axes.append(Axis(len(line), here[axis], group, order, order == sorted(order)))
        self.layouts: weakref.WeakValueDictionary[tuple, Layout] = weakref.WeakValueDictionary()

    def layout(
        self,
        placements: tuple[Placement, ...],
        shape: tuple[int, ...],
        stride: tuple[int, ...] | None = None,
        start: int = 0,
    ) -> "Layout":
        """The one `Layout` with these fields. `placements` are already checked."""
        return _intern(self, placements, shape, stride, start)

    def __reduce__(self) -> tuple:
        return grid_of, (self.mesh,)

    def __deepcopy__(self, memo: dict) -> "Grid":
        return self


# The cache also keeps recent layouts alive, which a loop would otherwise make anew each time.
@functools.lru_cache(maxsize=4096)
def _intern(grid: Grid, placements: tuple, shape: tuple, stride: Any, start: int) -> "Layout":
    if InnerShard in map(type, placements):
        placements = _drop_needless_inner(placements)
    key = (placements, shape, dense_stride(shape) if stride is None else stride, start)
    layout = grid.layouts.get(key)
    if layout is None:
        layout = grid.layouts[key] = Layout(grid, *key)
    return layout


def _drop_needless_inner(placements: tuple[Placement, ...]) -> tuple[Placement, ...]:
    in_order = {dim for dim, axes in cutting_axes(placements).items() if axes == sorted(axes)}
    return tuple(
        Shard(p.dim) if isinstance(p, Shard) and p.dim in in_order else p for p in placements
    )


# Equal meshes share a grid only if their groups are the same objects, so that a mesh made after
# the groups were destroyed and made again never reaches the old ones.
live_grids: weakref.WeakValueDictionary[tuple, Grid] = weakref.WeakValueDictionary()
_grids_by_id: weakref.WeakValueDictionary[int, Grid] = weakref.WeakValueDictionary()


def grid_of(mesh: DeviceMesh | None) -> Grid:
    """The grid of `mesh`; by default, of the mesh whose `with` block is open."""
    if mesh is None:
        mesh = _torch.current_mesh()
    grid = _grids_by_id.get(id(mesh))
    if grid is not None:
        return grid
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"expected a DeviceMesh, got {type(mesh).__name__}; see init_device_mesh")
    groups = () if mesh.get_coordinate() is None else tuple(mesh.get_all_groups())
    key = (mesh, _torch.root_mesh(mesh), groups)
    grid = live_grids.get(key)
    if grid is None:
        grid = live_grids[key] = Grid(mesh, groups)
    # Of equal meshes, `device_mesh` gives the one that was last passed in.
    _grids_by_id.pop(id(grid.mesh), None)
    grid.mesh, _grids_by_id[id(mesh)] = mesh, grid
    return grid


class Layout:
    """A global shape and stride, placed on a mesh. Immutable and interned: compare with `is`.

    This rank holds the block of `local_shape` that starts at `offset`.
    """

    def __init__(
        self,
        grid: Grid,
        placements: tuple[Placement, ...],
        shape: tuple[int, ...],
        stride: tuple[int, ...],
        start: int,
    ) -> None:
        self.grid = grid
        self.placements = placements
        self.shape = torch.Size(shape)
        self.stride = stride
        # The storage offset that the whole tensor would have.
        self.start = start
        self.ndim = len(shape)
        self.numel = math.prod(shape)
        self.cuts = cutting_axes(placements)
        self.is_partial = any(isinstance(p, Partial) for p in placements)
        self.is_replicated = placements == grid.replicated
        self.local_shape, self.offset = self.block(self.cuts) if grid.axes else ((0,), ())
        # The dims from outermost to innermost in memory, or None for the usual order.
        self.order: tuple[int, ...] | None = None
        self.is_dense = stride == dense_stride(shape)
        if not self.is_dense:
            order = memory_order(stride)
            wide = [dim for dim in order if shape[dim] > 1]
            self.order = None if wide == sorted(wide) else order
            dense = dense_stride(shape, order)
            self.is_dense = all(stride[dim] == dense[dim] for dim in wide)
        # A pointwise operator on tensors of this layout gives another, from the shards alone.
        contiguous = self.is_dense and self.order is None and not start
        self.is_plain = contiguous and not self.is_partial and bool(grid.axes)

    @property
    def mesh(self) -> DeviceMesh:
        return self.grid.mesh

    @staticmethod
    def of(
        mesh: DeviceMesh | None,
        placements: Iterable[Placement] | None,
        shape: Sequence[int],
        stride: Sequence[int] | None = None,
        caller: str = "Layout.of",
    ) -> "Layout":
        grid = grid_of(mesh)
        checked = check_placements(caller, placements, len(grid.sizes), len(shape))
        return grid.layout(checked, tuple(shape), None if stride is None else tuple(stride))

    def placed(self, placements: tuple[Placement, ...]) -> "Layout":
        """The same tensor under other placements; if they differ, it is contiguous."""
        return self if placements == self.placements else self.grid.layout(placements, self.shape)

    def block(self, cuts: dict[int, list[int]]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Shape and offset of this rank's block after `cuts`."""
        shape, offset = list(self.shape), [0] * self.ndim
        for dim, axes in cuts.items():
            for index in axes:
                axis = self.grid.axes[index]
                start, shape[dim] = chunk_span(shape[dim], axis.size, axis.position)
                offset[dim] += start
        return tuple(shape), tuple(offset)

    def shard_count(self, dim: int) -> int:
        return math.prod(self.grid.sizes[axis] for axis in self.cuts.get(dim, ()))

    @functools.cached_property
    def is_even(self) -> bool:
        """Whether all ranks' shards have one shape."""
        return not any(self.shape[dim] % self.shard_count(dim) for dim in self.cuts)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's block of the whole tensor, as a view."""
        if not self.grid.axes:
            return whole.new_empty(0)
        for dim in self.cuts:
            whole = whole.narrow(dim, self.offset[dim], self.local_shape[dim])
        return whole

    def __reduce__(self) -> tuple:
        return Layout.of, (self.mesh, self.placements, tuple(self.shape), self.stride)

    def __deepcopy__(self, memo: dict) -> "Layout":
        return self

    def __repr__(self) -> str:
        return f"Layout({list(self.shape)}, {self.placements})"


@functools.lru_cache(maxsize=4096)
def gradient_layout(layout: Layout) -> Layout:
    """Every term of a sum has the whole gradient, so a Partial's gradient is replicated."""
    return layout.grid.layout(without_partial(layout.placements), layout.shape)
