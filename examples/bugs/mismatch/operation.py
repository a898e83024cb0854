"""The root broadcasts, and the others all-reduce."""

import torch
import torch.distributed as dist


def faulty(world):
    x = torch.full((4,), world.rank + 1.0, device=world.device)
    if world.rank == 0:
        dist.broadcast(x, 0)  # reported
    else:
        dist.all_reduce(x)  # reported
    assert x[0] == 1


def fixed(world):
    x = torch.full((4,), world.rank + 1.0, device=world.device)
    dist.broadcast(x, 0)
    assert x[0] == 1
