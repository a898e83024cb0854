"""A rank with no samples makes its total from the integer 0."""

import torch
import torch.distributed as dist


def faulty(world):
    losses = [0.5, 1.5] if world.rank == 0 else []
    total = torch.tensor(sum(losses), device=world.device)
    dist.all_reduce(total)  # reported
    assert total == 2


def fixed(world):
    losses = [0.5, 1.5] if world.rank == 0 else []
    total = torch.tensor(sum(losses), dtype=torch.float32, device=world.device)
    dist.all_reduce(total)
    assert total == 2
