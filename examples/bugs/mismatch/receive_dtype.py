"""One stage sends bfloat16, and the next reads the same bytes as float16."""

import torch
import torch.distributed as dist


def faulty(world):
    if world.rank == 0:
        dist.send(torch.ones(4, dtype=torch.bfloat16, device=world.device), 1)  # reported
    else:
        activation = torch.zeros(4, dtype=torch.float16, device=world.device)
        dist.recv(activation, 0)  # reported
        assert activation[0] == 1


def fixed(world):
    if world.rank == 0:
        dist.send(torch.ones(4, dtype=torch.bfloat16, device=world.device), 1)
    else:
        activation = torch.zeros(4, dtype=torch.bfloat16, device=world.device)
        dist.recv(activation, 0)
        assert activation[0] == 1
