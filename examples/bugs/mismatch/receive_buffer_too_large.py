"""The receiver sizes its buffer for a full microbatch, and gets a short one."""

import torch
import torch.distributed as dist


def faulty(world):
    if world.rank == 0:
        dist.send(torch.ones(3, 8, device=world.device), 1)  # reported
    else:
        activation = torch.zeros(4, 8, device=world.device)
        dist.recv(activation, 0)  # reported
        assert activation[0, 0] == 1


def fixed(world):
    if world.rank == 0:
        dist.send(torch.ones(3, 8, device=world.device), 1)
    else:
        activation = torch.zeros(3, 8, device=world.device)
        dist.recv(activation, 0)
        assert activation[0, 0] == 1
