"""Both ranks send first. It works only for as long as the transport buffers the message."""

import torch
import torch.distributed as dist


def faulty(world):
    peer = 1 - world.rank
    mine, theirs = torch.full((2, 4), float(world.rank), device=world.device)
    dist.send(mine, peer)  # reported
    dist.recv(theirs, peer)
    assert theirs[0] == peer


def fixed(world):
    peer = 1 - world.rank
    mine, theirs = torch.full((2, 4), float(world.rank), device=world.device)
    if world.rank == 0:
        dist.send(mine, peer)
    dist.recv(theirs, peer)
    if world.rank == 1:
        dist.send(mine, peer)
    assert theirs[0] == peer
