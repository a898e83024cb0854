"""A two-level reduction starts its second level before the first has finished."""

import torch
import torch.distributed as dist

RANKS = 4


def faulty(world):
    mesh = world.mesh(across=2, within=2)
    x = torch.ones(4, device=world.device)
    first = dist.all_reduce(x, group=mesh.get_group("within"), async_op=True)  # reported
    dist.all_reduce(x, group=mesh.get_group("across"))  # reported
    first.wait()
    assert x[0] == 4


def fixed(world):
    mesh = world.mesh(across=2, within=2)
    x = torch.ones(4, device=world.device)
    first = dist.all_reduce(x, group=mesh.get_group("within"), async_op=True)
    first.wait()
    dist.all_reduce(x, group=mesh.get_group("across"))
    assert x[0] == 4
