"""Every use that `core` makes of torch's private API."""

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.optim.optimizer import _foreach_supported_types as _optimizer_types
from torch.utils import _foreach_utils, _pytree

functional_collectives = torch.ops._c10d_functional
make_wrapper = torch.Tensor._make_wrapper_subclass
no_torch_function = torch._C.DisableTorchFunctionSubclass
any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten


def current_mesh() -> device_mesh.DeviceMesh:
    return device_mesh._mesh_resources.get_current_mesh()


def root_mesh(mesh: device_mesh.DeviceMesh) -> device_mesh.DeviceMesh:
    return mesh._get_root_mesh()


def live_groups() -> dict[dist.ProcessGroup, dict[int, int]]:
    """This rank's groups, oldest first, each with its global ranks."""
    return dist.distributed_c10d._world.pg_group_ranks


def prefer_foreach_for(tensor_type: type) -> None:
    """Let torch's optimizers and clipping batch this type as they do plain tensors."""
    _optimizer_types.append(tensor_type)
    _foreach_utils._foreach_supported_types.append(tensor_type)
