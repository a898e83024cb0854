"""Your own torch code, on four processes."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hyper_parallel.testing import CommMode, assert_parity


@pytest.mark.ranks(1, 2, 4)
def test_sum(world):
    x = torch.full((8,), float(world.rank), device=world.device)
    with CommMode() as comm:
        dist.all_reduce(x)
    assert x[0] == sum(range(world.size))
    comm.assert_counts(all_reduce=1)


@pytest.mark.ranks(4)
def test_ddp_matches_one_process(world):
    reference = torch.nn.Linear(5, 3).to(world.device)
    model = DistributedDataParallel(copy.deepcopy(reference))
    batch = torch.randn(world.size, 2, 5, device=world.device)
    reference(batch).square().mean().backward()
    model(batch[world.rank]).square().mean().backward()
    assert_parity(reference, model)


@pytest.mark.ranks(4, expect="deadlock")
def test_logging_on_one_rank_hangs(world):
    if world.rank == 0:
        dist.all_reduce(torch.ones(1, device=world.device))
