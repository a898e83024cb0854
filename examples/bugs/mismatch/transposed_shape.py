"""One rank holds the matrix transposed. The sizes agree, so the wrong elements are summed."""

import torch
import torch.distributed as dist


def faulty(world):
    weight = torch.arange(6.0, device=world.device).view(2, 3)
    mine = weight.t().contiguous() if world.rank == 1 else weight.clone()
    dist.all_reduce(mine)  # reported
    assert mine.sum() == 2 * weight.sum()


def fixed(world):
    weight = torch.arange(6.0, device=world.device).view(2, 3)
    mine = weight.t().contiguous() if world.rank == 1 else weight.clone()
    mine = mine.t().contiguous() if world.rank == 1 else mine
    dist.all_reduce(mine)
    assert mine.sum() == 2 * weight.sum()
