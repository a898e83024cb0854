"""Five batches over two ranks: rank 0 reduces once more than rank 1."""

import torch
import torch.distributed as dist


def faulty(world):
    for batch in range(world.rank, 5, world.size):
        gradient = torch.full((4,), float(batch), device=world.device)
        dist.all_reduce(gradient)  # reported


def fixed(world):
    for batch in range(world.rank, 5 - 5 % world.size, world.size):
        gradient = torch.full((4,), float(batch), device=world.device)
        dist.all_reduce(gradient)
