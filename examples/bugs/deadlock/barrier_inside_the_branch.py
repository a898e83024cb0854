"""The barrier after saving is indented one level too far."""

import torch
import torch.distributed as dist


def faulty(world):
    if world.rank == 0:
        torch.save(torch.ones(4), world.tmp_path / "weights.pt")
        dist.barrier()  # reported


def fixed(world):
    if world.rank == 0:
        torch.save(torch.ones(4), world.tmp_path / "weights.pt")
    dist.barrier()
