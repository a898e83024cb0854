"""A layout as `torch.save` and `torch.distributed.checkpoint` store it."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core._torch import live_groups

from .layout import Layout, live_grids
from .placements import InnerShard, NormPartial, Partial, Replicate, Shard

_KINDS = {kind.__name__: kind for kind in (Shard, InnerShard, Replicate, Partial, NormPartial)}


def describe(layout: Layout) -> dict[str, Any]:
    """Plain data only: a group's name would mean another group in another run."""
    device_type, ranks = layout.grid.identity
    return {
        "device_type": device_type,
        "ranks": ranks,
        "axis_names": layout.mesh.mesh_dim_names,
        "placements": [(type(p).__name__, *p._fields.values()) for p in layout.placements],
        "shape": tuple(layout.shape),
        "stride": layout.stride,
        "position": [axis.position for axis in layout.grid.axes],
    }


def restore(saved: dict[str, Any]) -> Layout:
    placements = [_KINDS[name](*fields) for name, *fields in saved["placements"]]
    layout = Layout.of(_find_mesh(saved), placements, saved["shape"], saved["stride"])
    position = [axis.position for axis in layout.grid.axes]
    if len(position) != len(saved["position"]) or any(
        here != there and not placement.is_replicate()
        for here, there, placement in zip(position, saved["position"], placements, strict=False)
    ):
        raise RuntimeError(
            f"this DTensor holds the shard of mesh position {saved['position']}, but this rank is "
            f"at {position}; load each rank's own file, or save full_tensor(), or use "
            "torch.distributed.checkpoint"
        )
    return layout


def _find_mesh(saved: dict[str, Any]) -> DeviceMesh:
    """Making groups needs every rank, so a load uses only those that exist."""
    device_type, names, groups = saved["device_type"], saved["axis_names"], live_groups()
    for grid in reversed(list(live_grids.values())):
        alike = grid.identity == (device_type, saved["ranks"]) and grid.mesh.mesh_dim_names == names
        if alike and all(axis.group in groups for axis in grid.axes):
            return grid.mesh
    ranks = torch.tensor(saved["ranks"])
    by_ranks = {tuple(sorted(members)): group for group, members in groups.items()}
    found = []
    for axis in range(ranks.ndim if groups else 0):
        lines = ranks.movedim(axis, -1).reshape(-1, ranks.shape[axis]).tolist()
        found += [by_ranks.get(tuple(sorted(line))) for line in lines if dist.get_rank() in line]
    if len(found) != ranks.ndim or None in found:
        raise RuntimeError(
            f"this DTensor is one shard of a tensor on the mesh {saved['ranks']}; make that mesh "
            "before loading it, or save full_tensor(), or use torch.distributed.checkpoint"
        )
    names = names or tuple(f"axis{axis}" for axis in range(ranks.ndim))
    return DeviceMesh.from_group(found, device_type, ranks, mesh_dim_names=names)  # type: ignore[arg-type]


def chunks(layout: Layout) -> list:
    # Imported late: the checkpoint package takes most of a second to load.
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    if layout.is_partial:
        raise ValueError(
            f"cannot checkpoint a DTensor with placements {layout.placements}; "
            "redistribute its Partial axes to Replicate() or Shard() first"
        )
    # An empty shard shares its offset with another; of an empty tensor, one must still be saved.
    if not layout.grid.axes or (0 in layout.local_shape and layout.numel):
        return []
    return [ChunkStorageMetadata(torch.Size(layout.offset), torch.Size(layout.local_shape))]


def write_items(fqn: str, local: torch.Tensor, layout: Layout) -> list:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    properties = TensorProperties.create_from_tensor(local)
    return [
        WriteItem(
            index=MetadataIndex(fqn, chunk.offsets),
            type=WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, layout.shape),
        )
        for chunk in chunks(layout)
    ]
