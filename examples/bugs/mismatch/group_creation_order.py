"""The last rank creates the same two groups as the others, in the opposite order."""

import torch
import torch.distributed as dist

RANKS = 3


def faulty(world):
    members = [(0, 1, 2), (1, 2)]
    order = reversed(members) if world.rank == 2 else members
    groups = {ranks: dist.new_group(list(ranks)) for ranks in order}  # reported
    x = torch.ones(1, device=world.device)
    dist.all_reduce(x, group=groups[0, 1, 2])
    assert x == 3


def fixed(world):
    members = [(0, 1, 2), (1, 2)]
    groups = {ranks: dist.new_group(list(ranks)) for ranks in members}
    x = torch.ones(1, device=world.device)
    dist.all_reduce(x, group=groups[0, 1, 2])
    assert x == 3
