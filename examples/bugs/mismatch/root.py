"""Each rank names itself as the source of the broadcast."""

import torch
import torch.distributed as dist


def faulty(world):
    seed = torch.tensor([100 + world.rank], device=world.device)
    dist.broadcast(seed, src=world.rank)  # reported
    assert seed == 100


def fixed(world):
    seed = torch.tensor([100 + world.rank], device=world.device)
    dist.broadcast(seed, src=0)
    assert seed == 100
