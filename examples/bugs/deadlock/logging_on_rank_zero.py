"""Rank 0 averages the loss for its log, while the others wait for it to send a batch."""

import torch
import torch.distributed as dist

RANKS = 4


def faulty(world):
    loss, batch = torch.ones(1, device=world.device), torch.zeros(4, device=world.device)
    if world.rank == 0:
        dist.all_reduce(loss)  # reported
        for peer in range(1, world.size):
            dist.send(batch + peer, peer)
    else:
        dist.recv(batch, 0)  # reported
        assert batch[0] == world.rank


def fixed(world):
    loss, batch = torch.ones(1, device=world.device), torch.zeros(4, device=world.device)
    dist.all_reduce(loss)
    if world.rank == 0:
        for peer in range(1, world.size):
            dist.send(batch + peer, peer)
    else:
        dist.recv(batch, 0)
        assert batch[0] == world.rank
