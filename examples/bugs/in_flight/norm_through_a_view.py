"""The norm is taken from a view of a bucket that is still being reduced."""

import torch
import torch.distributed as dist

OPTIONS = {"sanitize": True}


def faulty(world):
    bucket = torch.ones(8, device=world.device)
    bias_gradient = bucket[4:]
    work = dist.all_reduce(bucket, async_op=True)  # reported
    norm = bias_gradient.norm()  # reported
    work.wait()
    assert norm > 0


def fixed(world):
    bucket = torch.ones(8, device=world.device)
    bias_gradient = bucket[4:]
    work = dist.all_reduce(bucket, async_op=True)
    work.wait()
    norm = bias_gradient.norm()
    assert norm > 0
