"""Fully sharded data parallelism: FSDP on a 1-D mesh, HSDP on a 2-D one."""

from hyper_parallel.core.fully_shard.api import fully_shard
from hyper_parallel.core.fully_shard.hold import Hold, hold_unsharded
from hyper_parallel.core.fully_shard.module import (
    FSDPModule,
    HSDPModule,
    UnshardHandle,
    register_fsdp_forward_method,
)
from hyper_parallel.core.fully_shard.policies import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
)
from hyper_parallel.core.fully_shard.state_dict import full_state_dict, load_full_state_dict

__all__ = [
    "CPUOffloadPolicy",
    "FSDPModule",
    "HSDPModule",
    "Hold",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "UnshardHandle",
    "full_state_dict",
    "fully_shard",
    "hold_unsharded",
    "load_full_state_dict",
    "register_fsdp_forward_method",
]
