"""Every rank of a ring receives before it sends, so nobody starts."""

import torch
import torch.distributed as dist

RANKS = 3


def faulty(world):
    token = torch.zeros(1, device=world.device)
    left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    dist.recv(token, left)  # reported
    dist.send(token + 1, right)
    assert token == left + 1


def fixed(world):
    token = torch.zeros(1, device=world.device)
    left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    if world.rank > 0:
        dist.recv(token, left)
    dist.send(token + 1, right)
    if world.rank == 0:
        dist.recv(token, left)
    assert token == left + 1
