"""Rank 0 takes results from whoever is ready. NCCL has no such receive."""

import torch
import torch.distributed as dist

RANKS = 3


def faulty(world):
    result = torch.full((1,), float(world.rank), device=world.device)
    if world.rank == 0:
        for _ in range(1, world.size):
            dist.recv(result)  # reported
    else:
        dist.send(result, 0)


def fixed(world):
    result = torch.full((1,), float(world.rank), device=world.device)
    if world.rank == 0:
        for peer in range(1, world.size):
            dist.recv(result, peer)
    else:
        dist.send(result, 0)
