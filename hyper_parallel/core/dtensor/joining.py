"""What `from_local` must find out or put right before the ranks' tensors count as one."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .collectives import all_gather, broadcast
from .layout import Grid, Layout, chunk_span, cutting_axes, gradient_layout, grid_of
from .placements import AVG, SUM, Partial, Placement, check_placements
from .route import move


def join(
    local: Tensor,
    mesh: DeviceMesh | None,
    placements: Sequence[Placement] | None,
    run_check: bool | None,
    shape: Sequence[int] | None,
    stride: Sequence[int] | None,
) -> tuple[Tensor, Layout]:
    """This rank's shard, and the layout of the whole."""
    grid, ndim = grid_of(mesh), local.ndim if shape is None else len(shape)
    placed = check_placements("DTensor.from_local", placements, len(grid.sizes), ndim)
    if local.device.type not in (grid.mesh.device_type, "meta"):
        local = local.to(grid.mesh.device_type)
    if shape is None or run_check:
        found = infer_shape(local, grid, placed, run_check)
        shape = found if shape is None else shape
    layout = grid.layout(placed, tuple(shape), None if stride is None else tuple(stride))
    if not grid.axes:
        local = local.flatten()[:0]
    elif local.shape != layout.local_shape:
        raise ValueError(
            f"DTensor.from_local: under {placed}, this rank's shard of {list(shape)} has shape "
            f"{list(layout.local_shape)}, not {list(local.shape)}; cut shards as torch.chunk "
            "does, or use distribute_tensor"
        )
    if run_check:
        local = _with_first_replica(local, layout)
    if layout.is_partial and local.requires_grad:
        local = _with_term_gradient(local, layout)
    return local, layout


def infer_shape(
    local: Tensor, grid: Grid, placements: tuple[Placement, ...], run_check: bool | None
) -> tuple[int, ...]:
    """The global shape. Ranks that exchange sizes all raise if the shards do not fit it."""
    cuts = cutting_axes(placements)
    asked = [
        index
        for index, axis in enumerate(grid.axes)
        if axis.size > 1 and (run_check or placements[index].is_shard())
    ]
    if run_check is False or not asked or not local.ndim:
        even = list(local.shape)
        for dim, axes in cuts.items():
            for index in axes:
                even[dim] *= grid.sizes[index]
        return tuple(even)
    table = torch.tensor(local.shape, device=grid.mesh.device_type)
    for index in reversed(asked):
        table = all_gather(table[None], grid.axes[index], 0, grid.sizes[index])
    positions = itertools.product(*(range(grid.sizes[index]) for index in asked))
    shards = [
        (dict(zip(asked, position, strict=True)), sizes)
        for position, sizes in zip(positions, table.view(-1, local.ndim).tolist(), strict=True)
    ]
    shape = list(shards[0][1])
    for dim, axes in cuts.items():
        shape[dim] = sum(
            sizes[dim]
            for position, sizes in shards
            if not any(at for index, at in position.items() if index not in axes)
        )
    for position, sizes in shards:
        expected = list(shape)
        for dim, axes in cuts.items():
            for index in axes:
                _, expected[dim] = chunk_span(
                    expected[dim], grid.sizes[index], position.get(index, 0)
                )
        if sizes != expected:
            raise ValueError(
                f"DTensor.from_local: shards of shapes {[sizes for _, sizes in shards]} are not "
                f"the torch.chunk pieces of {shape} under {placements}; cut them as torch.chunk "
                "does, or use distribute_tensor"
            )
    return tuple(shape)


def _with_first_replica(local: Tensor, layout: Layout) -> Tensor:
    first = local.detach()
    for axis, placement in zip(layout.grid.axes, layout.placements, strict=False):
        if placement.is_replicate() and axis.size > 1:
            first = broadcast(first, axis, 0)
    local = local.clone()
    local.detach().copy_(first)
    return local


def _with_term_gradient(term: Tensor, layout: Layout) -> Tensor:
    """Scale the whole tensor's gradient by its derivative in this rank's term."""
    partials = [
        (size, placement)
        for size, placement in zip(layout.grid.sizes, layout.placements, strict=True)
        if isinstance(placement, Partial) and placement is not SUM
    ]
    if not partials:
        return term
    values, reduced = term.detach(), gradient_layout(layout)
    summed = layout.placed(tuple(SUM if p.is_partial() else p for p in layout.placements))

    def scale(grad: Tensor) -> Tensor:
        if partials[0][1] is AVG:
            return functools.reduce(torch.div, [size for size, _ in partials], grad)
        if partials[0][1].reduce_op == "product":
            zero = values == 0
            nonzero = values.masked_fill(zero, 1)
            other_zeros = move(zero.int(), summed, reduced) - zero.int()
            return grad * move(nonzero, layout, reduced) / nonzero * (other_zeros == 0)
        winner = (values == move(values, layout, reduced)).to(grad.dtype)
        return grad * winner / move(winner, summed, reduced)

    term = term.view_as(term)
    if term.requires_grad:
        term.register_hook(scale)
    return term
