"""Each rank reduces with its right neighbour first, and the three groups wait in a circle."""

import torch
import torch.distributed as dist

RANKS = 3


def faulty(world):
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
    x = torch.ones(4, device=world.device)
    for index in (world.rank, (world.rank - 1) % 3):
        dist.all_reduce(x, group=pairs[index])  # reported


def fixed(world):
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
    x = torch.ones(4, device=world.device)
    for index in sorted((world.rank, (world.rank - 1) % 3)):
        dist.all_reduce(x, group=pairs[index])
