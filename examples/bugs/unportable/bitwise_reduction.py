"""Overflow flags are combined with a bitwise or, which NCCL lacks."""

import torch
import torch.distributed as dist


def faulty(world):
    overflowed = torch.tensor([world.rank], dtype=torch.int32, device=world.device)
    dist.all_reduce(overflowed, dist.ReduceOp.BOR)  # reported
    assert overflowed == 1


def fixed(world):
    overflowed = torch.tensor([world.rank], dtype=torch.int32, device=world.device)
    dist.all_reduce(overflowed, dist.ReduceOp.MAX)
    assert overflowed == 1
