"""Both ranks start a send and then a receive. On NCCL each send blocks the receive behind it."""

import torch
import torch.distributed as dist


def faulty(world):
    peer = 1 - world.rank
    mine, theirs = torch.full((2, 4), float(world.rank), device=world.device)
    works = [dist.isend(mine, peer), dist.irecv(theirs, peer)]  # reported
    for work in works:
        work.wait()
    assert theirs[0] == peer


def fixed(world):
    peer = 1 - world.rank
    mine, theirs = torch.full((2, 4), float(world.rank), device=world.device)
    exchange = [dist.P2POp(dist.isend, mine, peer), dist.P2POp(dist.irecv, theirs, peer)]
    works = dist.batch_isend_irecv(exchange)
    for work in works:
        work.wait()
    assert theirs[0] == peer
