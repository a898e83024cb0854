"""A checkpoint's shards are joined in the order of their file names: 0, 10, 5."""

import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel.testing import assert_parity

RANKS = 3


def resume(world, order):
    reference = nn.Linear(4, 15, bias=False, device=world.device)
    start = 5 * world.rank
    torch.save(reference.weight[start : start + 5].clone(), world.tmp_path / f"{start}.pt")
    dist.barrier()
    files = sorted(world.tmp_path.glob("*.pt"), key=order)
    weight = torch.cat([torch.load(file, map_location=world.device).detach() for file in files])
    assert_parity(reference, {"weight": weight})  # reported: the shards are permuted


def faulty(world):
    resume(world, order=str)


def fixed(world):
    resume(world, order=lambda file: int(file.stem))
