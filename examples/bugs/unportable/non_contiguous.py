"""A column of a matrix is reduced in place. NCCL refuses it."""

import torch
import torch.distributed as dist


def faulty(world):
    statistics = torch.ones(4, 2, device=world.device)
    column = statistics[:, 0]
    dist.all_reduce(column)  # reported
    assert column[0] == world.size


def fixed(world):
    statistics = torch.ones(4, 2, device=world.device)
    column = statistics[:, 0].contiguous()
    dist.all_reduce(column)
    assert column[0] == world.size
