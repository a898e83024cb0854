"""Apply functions to whole matrices that are sharded over a mesh, each on one rank only.

Every matrix gets an owner. Axis by axis, one all-to-all moves all the matrices' blocks towards
their owners, and one more brings the results back. Along an axis on which the matrices are
replicated, the owner has its blocks already and only the results travel.

Each function here empties the containers of blocks that it is given, so that the matrices are in
memory twice at most.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core.dtensor import InnerShard
from hyper_parallel.core.dtensor.layout import Axis, chunk_span, grid_of
from hyper_parallel.core.optimizer.partition import assign
from hyper_parallel.core.shards import shard_dims

Shape = tuple[int, int]


class Job(NamedTuple):
    """`shard()` makes this rank's part of a matrix that is distributed as `param` is."""

    param: Tensor
    shard: Callable[[], Tensor]
    function: Callable[[Tensor], Tensor]


class _Hop(NamedTuple):
    """One matrix on one axis: who collects it, the dim that is cut, and each peer's block."""

    owner: int
    dim: int | None
    shapes: list[Shape]

    def block(self, matrix: Tensor, peer: int) -> Tensor:
        if self.dim is None:
            return matrix
        length = self.shapes[0][self.dim]  # That of all but the last blocks.
        start = min(peer * length, matrix.shape[self.dim])
        return matrix.narrow(self.dim, start, self.shapes[peer][self.dim])


def cut_order(param: Any) -> tuple[int, ...]:
    """The mesh axes, in the order in which they cut `param`.

    `fully_shard` cuts the shards of tensor parallelism though its axis comes first on the mesh.
    Ours marks that with `InnerShard`, and torch's with a split factor.
    """
    lateness = [
        getattr(placement, "split_factor", 1) + isinstance(placement, InnerShard)
        for placement in param.placements
    ]
    return tuple(sorted(range(len(lateness)), key=lateness.__getitem__))


def map_whole_matrices(jobs: list[Job], mesh: DeviceMesh, axes: Sequence[int]) -> list[Tensor]:
    """This rank's shard of each job's `function(matrix)`. All shards have one dtype."""
    shards = {index: job.shard() for index, job in enumerate(jobs)}
    if not (lines := grid_of(mesh).axes):  # This rank is outside the mesh.
        return list(shards.values())
    like = shards[0].new_empty(0)
    axes = [axis for axis in axes if lines[axis].size > 1]
    # Newton-Schulz multiplies matrices of the shorter side.
    costs = [min(job.param.shape) * job.param.numel() for job in jobs]
    routes = [
        _route(job.param, owner, axes, lines)
        for job, owner in zip(jobs, assign(costs, mesh.size()), strict=True)
    ]

    def solve(blocks: dict[int, Tensor], depth: int) -> dict[int, Tensor]:
        if depth < 0 or not blocks:
            return {index: jobs[index].function(blocks.pop(index)) for index in list(blocks)}
        line = lines[axes[depth]]
        hops = {index: routes[index][depth] for index in blocks}
        results = solve(_collect(blocks, hops, line, like), depth - 1)
        return _hand_out(results, hops, line, like)

    shards = solve(shards, len(axes) - 1)
    return [shards[index] for index in range(len(jobs))]


def _route(param: Any, owner: int, axes: Sequence[int], lines: list[Axis]) -> list[_Hop]:
    hops, shape, dims = [], tuple(param.shape), shard_dims(param)
    for axis in axes:
        size, dim = lines[axis].size, dims[axis]
        shapes: list[Shape] = [shape] * size
        if dim is not None:
            lengths = [chunk_span(shape[dim], size, peer)[1] for peer in range(size)]
            shapes = [(n, shape[1]) if dim == 0 else (shape[0], n) for n in lengths]
        owner, position = divmod(owner, size)
        hops.append(_Hop(position, dim, shapes))
        shape = shapes[lines[axis].position]
    return hops


def _collect(
    blocks: dict[int, Tensor], hops: dict[int, _Hop], line: Axis, like: Tensor
) -> dict[int, Tensor]:
    """Join, along one axis, the blocks of the matrices that this rank collects."""
    peers = range(line.size)
    cut = [index for index, hop in hops.items() if hop.dim is not None]
    outgoing = [[blocks.pop(index) for index in cut if hops[index].owner == peer] for peer in peers]
    mine = {index: block for index, block in blocks.items() if hops[index].owner == line.position}
    blocks.clear()
    if cut:
        owned = [index for index in cut if hops[index].owner == line.position]
        incoming = [[hops[index].shapes[peer] for index in owned] for peer in peers]
        for index, *parts in zip(owned, *_exchange(outgoing, incoming, line, like), strict=True):
            mine[index] = torch.cat(parts, hops[index].dim or 0)
    return mine


def _hand_out(
    results: dict[int, Tensor], hops: dict[int, _Hop], line: Axis, like: Tensor
) -> dict[int, Tensor]:
    """Undo `_collect`: give every peer on the axis its block of each result."""
    peers, me = range(line.size), line.position
    owned = [[index for index, hop in hops.items() if hop.owner == peer] for peer in peers]
    outgoing = [[hops[i].block(results[i], peer) for i in owned[me]] for peer in peers]
    results.clear()
    incoming = [[hops[index].shapes[me] for index in indices] for indices in owned]
    received = _exchange(outgoing, incoming, line, like)
    return {
        index: block
        for indices, blocks in zip(owned, received, strict=True)
        for index, block in zip(indices, blocks, strict=True)
    }


def _exchange(
    outgoing: list[list[Tensor]], incoming: list[list[Shape]], line: Axis, like: Tensor
) -> list[list[Tensor]]:
    """One all-to-all. Both arguments, and the result, hold a list of blocks per peer."""
    peers = sorted(range(line.size), key=line.group_ranks.__getitem__)
    sent = torch.cat([like, *(b.reshape(-1) for p in peers for b in outgoing[p])])
    sent_sizes = [sum(block.numel() for block in outgoing[peer]) for peer in peers]
    outgoing.clear()
    sizes = [sum(map(math.prod, incoming[peer])) for peer in peers]
    received = like.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, sent_sizes, group=line.group)
    blocks: list[list[Tensor]] = [[] for _ in peers]
    for peer, flat in zip(peers, received.split(sizes), strict=True):
        parts = flat.split([math.prod(shape) for shape in incoming[peer]])
        blocks[peer] = list(map(Tensor.view, parts, incoming[peer]))
    return blocks
