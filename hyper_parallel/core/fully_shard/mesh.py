"""A data-parallel mesh, as one unit uses it."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from hyper_parallel.core import _torch
from hyper_parallel.core.device import get_device_handle
from hyper_parallel.core.dtensor.layout import Layout, grid_of
from hyper_parallel.core.dtensor.placements import REPLICATE, Placement
from hyper_parallel.core.utils.groups import get_or_create_group


class DataParallelMesh:
    def __init__(self, mesh: DeviceMesh | None) -> None:
        if mesh is None:
            mesh = _whole_world()
        if not isinstance(mesh, DeviceMesh) or mesh.ndim > 2:
            raise ValueError(
                "mesh must be a DeviceMesh with 1 axis (shard) or 2 (replicate, shard), "
                f"got {mesh!r}; slice a larger one, as in mesh['dp']"
            )
        axes = grid_of(mesh).axes
        if not axes:
            raise ValueError(f"rank {dist.get_rank()} is not in the mesh {mesh}")
        self.mesh = mesh
        self.size = mesh.size()
        self.shard = axes[-1]
        self.replicate = axes[0] if self.size > self.shard.size else None
        # Collectives order their rows by rank in the group, which a mesh need not follow.
        self.is_in_group_order = self.shard.group_ranks == sorted(self.shard.group_ranks)
        self.device = torch.device(mesh.device_type)
        if mesh.device_type != "cpu":
            index = get_device_handle(self.device).current_device()
            self.device = torch.device(mesh.device_type, index)
        self._joined: dict[DeviceMesh, DeviceMesh] = {}

    def layout(self, placement: Placement, shape: torch.Size, inner: Layout | None) -> Layout:
        """Of a parameter with `placement` on the shard axis, over its tensor-parallel `inner`."""
        placements = (REPLICATE, placement)[-self.mesh.ndim :]
        if inner is None:
            return Layout.of(self.mesh, placements, shape)
        if inner.mesh not in self._joined:
            self._joined[inner.mesh] = self._join(inner.mesh)
        return Layout.of(self._joined[inner.mesh], (*placements, *inner.placements), shape)

    def _join(self, inner: DeviceMesh) -> DeviceMesh:
        shared = set(self.mesh.mesh.flatten().tolist()) & set(inner.mesh.flatten().tolist())
        names = [mesh.mesh_dim_names for mesh in (self.mesh, inner)]
        if len(shared) == 1 and names[0] and names[1] and not set(names[0]) & set(names[1]):
            try:
                return _torch.join_meshes(self.mesh, inner)
            except RuntimeError:
                pass
        raise ValueError(
            f"it is already a DTensor on {inner}; that mesh and {self.mesh} must be different "
            "named axes of one mesh, as mesh['tp'] and mesh['dp'] are"
        )

    def subgroup(self, size: int) -> dist.ProcessGroup:
        """This rank's run of `size` neighbours along the shard axis."""
        start = self.shard.group.rank() // size * size
        ranks = dist.get_process_group_ranks(self.shard.group)
        return get_or_create_group(ranks[start : start + size])


def _whole_world() -> DeviceMesh:
    if not dist.is_initialized():
        dist.init_process_group()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return init_device_mesh(accelerator.type if accelerator else "cpu", (dist.get_world_size(),))
