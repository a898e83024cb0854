"""The sum is checked before it is waited for. The report blames that, not the assertion."""

import torch
import torch.distributed as dist


def faulty(world):
    x = torch.ones(4, device=world.device)
    work = dist.all_reduce(x, async_op=True)  # reported
    assert x[0] == world.size
    work.wait()


def fixed(world):
    x = torch.ones(4, device=world.device)
    work = dist.all_reduce(x, async_op=True)
    work.wait()
    assert x[0] == world.size
