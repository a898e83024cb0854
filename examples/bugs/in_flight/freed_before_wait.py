"""A full gradient's storage is released as soon as its reduction has been started."""

import torch
import torch.distributed as dist


def faulty(world):
    full, shard = torch.ones(8, device=world.device), torch.empty(4, device=world.device)
    work = dist.reduce_scatter_tensor(shard, full, async_op=True)  # reported
    full.untyped_storage().resize_(0)
    work.wait()
    assert shard[0] == 2


def fixed(world):
    full, shard = torch.ones(8, device=world.device), torch.empty(4, device=world.device)
    work = dist.reduce_scatter_tensor(shard, full, async_op=True)
    work.wait()
    full.untyped_storage().resize_(0)
    assert shard[0] == 2
