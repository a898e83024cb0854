"""Waiting for a group's last call covers the earlier ones, but not the other way round."""

import torch
import torch.distributed as dist

OPTIONS = {"sanitize": True}


def faulty(world):
    buckets = [torch.ones(4, device=world.device) for _ in range(3)]
    works = [dist.all_reduce(bucket, async_op=True) for bucket in buckets]  # reported
    works[0].wait()
    assert torch.cat(buckets).min() > 0  # reported


def fixed(world):
    buckets = [torch.ones(4, device=world.device) for _ in range(3)]
    works = [dist.all_reduce(bucket, async_op=True) for bucket in buckets]
    works[-1].wait()
    assert torch.cat(buckets).min() > 0
