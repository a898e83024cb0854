"""Under DDP, rank 1 has a batch more, and nobody joins its gradient reduction."""

import torch
from torch.nn.parallel import DistributedDataParallel


def faulty(world):
    model = DistributedDataParallel(torch.nn.Linear(4, 1, device=world.device))
    for _ in range(2 + world.rank):
        model(torch.ones(2, 4, device=world.device)).sum().backward()  # reported


def fixed(world):
    model = DistributedDataParallel(torch.nn.Linear(4, 1, device=world.device))
    with model.join():
        for _ in range(2 + world.rank):
            model(torch.ones(2, 4, device=world.device)).sum().backward()
