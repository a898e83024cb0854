"""The shape and offset of one rank's shard."""

from collections.abc import Sequence

from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core.dtensor.layout import Layout, chunk_span
from hyper_parallel.core.dtensor.placements import Placement

ShapeAndOffset = tuple[tuple[int, ...], tuple[int, ...]]


def compute_local_shape_and_global_offset(
    global_shape: Sequence[int], device_mesh: DeviceMesh, placements: Sequence[Placement]
) -> ShapeAndOffset:
    """This rank's block. A rank outside the mesh gets `((0,), ())`."""
    caller = "compute_local_shape_and_global_offset"
    layout = Layout.of(device_mesh, placements, global_shape, caller=caller)
    return layout.local_shape, layout.offset


def compute_local_shape_and_global_offset_by_ceil_chunk(
    global_shape: Sequence[int], shard_dim: int, shard_count: int, shard_rank: int
) -> ShapeAndOffset:
    """The block of piece `shard_rank` when `shard_dim` is cut as `torch.chunk` cuts it."""
    shape, offset = list(global_shape), [0] * len(global_shape)
    if not -len(shape) <= shard_dim < len(shape):
        raise ValueError(f"shard_dim {shard_dim} is out of range for shape {shape}")
    if shard_count < 1:
        raise ValueError(f"shard_count must be positive, not {shard_count}")
    if not 0 <= shard_rank < shard_count:
        raise ValueError(f"shard_rank {shard_rank} is out of range for {shard_count} shards")
    offset[shard_dim], shape[shard_dim] = chunk_span(shape[shard_dim], shard_count, shard_rank)
    return tuple(shape), tuple(offset)
