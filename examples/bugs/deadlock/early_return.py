"""The rank whose loss is not finite skips the step alone."""

import torch
import torch.distributed as dist

RANKS = 3


def faulty(world):
    loss = torch.tensor(float("nan") if world.rank == 1 else 1.0, device=world.device)
    if not loss.isfinite():
        return
    dist.all_reduce(torch.ones(4, device=world.device))  # reported


def fixed(world):
    loss = torch.tensor(float("nan") if world.rank == 1 else 1.0, device=world.device)
    dist.all_reduce(loss)
    if not loss.isfinite():
        return
    dist.all_reduce(torch.ones(4, device=world.device))
