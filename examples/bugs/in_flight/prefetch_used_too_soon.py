"""A layer computes with weights whose all-gather was started and never waited for."""

import torch
import torch.distributed as dist

OPTIONS = {"sanitize": True}


def faulty(world):
    shard, weight = torch.ones(2, 4, device=world.device), torch.zeros(4, 4, device=world.device)
    dist.all_gather_into_tensor(weight, shard, async_op=True)  # reported
    output = torch.ones(4, device=world.device) @ weight  # reported
    assert output[0] == 4


def fixed(world):
    shard, weight = torch.ones(2, 4, device=world.device), torch.zeros(4, 4, device=world.device)
    dist.all_gather_into_tensor(weight, shard, async_op=True).wait()
    output = torch.ones(4, device=world.device) @ weight
    assert output[0] == 4
