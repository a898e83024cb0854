"""Tags pick messages out of order. NCCL ignores them, and would swap the two."""

import torch
import torch.distributed as dist


def faulty(world):
    labels, mask = torch.zeros(2, 4, device=world.device)
    if world.rank == 0:
        works = [dist.isend(labels + 1, 1, tag=1), dist.isend(mask + 2, 1, tag=2)]  # reported
    else:
        works = [dist.irecv(mask, 0, tag=2), dist.irecv(labels, 0, tag=1)]  # reported
    for work in works:
        work.wait()
    assert world.rank == 0 or (labels[0], mask[0]) == (1, 2)


def fixed(world):
    labels, mask = torch.zeros(2, 4, device=world.device)
    if world.rank == 0:
        works = [dist.isend(labels + 1, 1, tag=1), dist.isend(mask + 2, 1, tag=2)]
    else:
        works = [dist.irecv(labels, 0, tag=1), dist.irecv(mask, 0, tag=2)]
    for work in works:
        work.wait()
    assert world.rank == 0 or (labels[0], mask[0]) == (1, 2)
