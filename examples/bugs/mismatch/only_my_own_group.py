"""Each rank creates only the group that it belongs to."""

import torch
import torch.distributed as dist

RANKS = 4


def faulty(world):
    pairs = [[0, 1], [2, 3]]
    group = dist.new_group(pairs[world.rank // 2])  # reported
    x = torch.tensor(world.rank, device=world.device)
    dist.all_reduce(x, group=group)
    assert x == sum(pairs[world.rank // 2])


def fixed(world):
    pairs = [[0, 1], [2, 3]]
    group = [dist.new_group(pair) for pair in pairs][world.rank // 2]
    x = torch.tensor(world.rank, device=world.device)
    dist.all_reduce(x, group=group)
    assert x == sum(pairs[world.rank // 2])
