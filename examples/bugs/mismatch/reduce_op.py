"""Two metrics are reduced in the order in which each rank happened to record them."""

import torch
import torch.distributed as dist


def faulty(world):
    metrics = [("slowest", dist.ReduceOp.MAX), ("tokens", dist.ReduceOp.SUM)]
    recorded = dict(reversed(metrics) if world.rank == 1 else metrics)
    for name in recorded:
        dist.all_reduce(torch.ones(1, device=world.device), recorded[name])  # reported


def fixed(world):
    metrics = [("slowest", dist.ReduceOp.MAX), ("tokens", dist.ReduceOp.SUM)]
    recorded = dict(reversed(metrics) if world.rank == 1 else metrics)
    for name in sorted(recorded):
        dist.all_reduce(torch.ones(1, device=world.device), recorded[name])
