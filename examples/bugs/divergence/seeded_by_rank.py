"""A head that is added after DDP's broadcast starts from each rank's own seed."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hyper_parallel.testing import assert_replicated


def build(world, head_first):
    torch.manual_seed(world.rank)
    model = nn.ModuleDict({"body": nn.Linear(4, 4, device=world.device)})
    head = nn.Linear(4, 2, device=world.device)
    if head_first:
        model["head"] = head
    wrapped = DistributedDataParallel(model)
    model["head"] = head
    assert_replicated(wrapped)  # reported: head.weight: replicas 0 and 1 differ


def faulty(world):
    build(world, head_first=False)


def fixed(world):
    build(world, head_first=True)
