"""The ranks start work on two groups in opposite orders, which can hang NCCL."""

import torch
import torch.distributed as dist


def faulty(world):
    calls = [(torch.ones(4, device=world.device), dist.new_group()) for _ in range(2)]
    if world.rank == 1:
        calls.reverse()
    works = [dist.all_reduce(x, group=group, async_op=True) for x, group in calls]  # reported
    for work in works:
        work.wait()
    assert all(x[0] == 2 for x, _ in calls)


def fixed(world):
    calls = [(torch.ones(4, device=world.device), dist.new_group()) for _ in range(2)]
    works = [dist.all_reduce(x, group=group, async_op=True) for x, group in calls]
    for work in works:
        work.wait()
    assert all(x[0] == 2 for x, _ in calls)
