"""The gradient is divided while it is still being reduced."""

import torch
import torch.distributed as dist


def faulty(world):
    gradient = torch.ones(4, device=world.device)
    work = dist.all_reduce(gradient, async_op=True)  # reported
    gradient /= world.size
    work.wait()
    assert gradient[0] == 1


def fixed(world):
    gradient = torch.ones(4, device=world.device)
    work = dist.all_reduce(gradient, async_op=True)
    work.wait()
    gradient /= world.size
    assert gradient[0] == 1
