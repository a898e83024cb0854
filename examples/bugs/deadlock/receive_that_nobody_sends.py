"""The second stage expects one microbatch more than the first one sends."""

import torch
import torch.distributed as dist


def faulty(world):
    activation = torch.ones(4, device=world.device)
    if world.rank == 0:
        for _ in range(3):
            dist.send(activation, 1)
    else:
        for _ in range(4):
            dist.recv(activation, 0)  # reported


def fixed(world):
    activation = torch.ones(4, device=world.device)
    if world.rank == 0:
        for _ in range(3):
            dist.send(activation, 1)
    else:
        for _ in range(3):
            dist.recv(activation, 0)
