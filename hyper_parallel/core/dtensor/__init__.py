"""A tensor spread over a device mesh. See docs/dtensor.md."""

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .. import whole_state as whole_state  # Extends torch's full_state_dict option.
from . import functions as functions
from .custom import check_sharding, register_sharding
from .dispatch import ReplicatedFallbackWarning
from .distribute import distribute_module, distribute_tensor
from .dtensor import DTensor
from .factories import empty, full, ones, rand, randn, zeros
from .local_map import local_map
from .mixing import implicit_replication
from .placements import InnerShard, Partial, Placement, Replicate, Shard

__all__ = [
    "DTensor",
    "DeviceMesh",
    "InnerShard",
    "Partial",
    "Placement",
    "Replicate",
    "ReplicatedFallbackWarning",
    "Shard",
    "check_sharding",
    "distribute_module",
    "distribute_tensor",
    "empty",
    "full",
    "implicit_replication",
    "init_device_mesh",
    "local_map",
    "ones",
    "rand",
    "randn",
    "register_sharding",
    "zeros",
]
