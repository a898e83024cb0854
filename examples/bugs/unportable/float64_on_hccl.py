"""A metric is summed in float64, which HCCL cannot reduce."""

import torch
import torch.distributed as dist

OPTIONS = {"target": "hccl"}


def faulty(world):
    total = torch.ones(1, dtype=torch.float64, device=world.device)
    dist.all_reduce(total)  # reported
    assert total == world.size


def fixed(world):
    total = torch.ones(1, dtype=torch.float32, device=world.device)
    dist.all_reduce(total)
    assert total == world.size
