"""Ranks have different numbers of real tokens, and each averages over its own."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hyper_parallel.testing import assert_parity


def train(world, count_globally):
    reference = nn.Linear(5, 3, device=world.device)
    model = DistributedDataParallel(copy.deepcopy(reference))
    batch = torch.randn(8, 5, device=world.device)
    labels = torch.tensor([0, 1, 2, 1, 2, -100, -100, -100], device=world.device)
    nn.functional.cross_entropy(reference(batch), labels).backward()

    batch, labels = batch.chunk(2)[world.rank], labels.chunk(2)[world.rank]
    tokens = (labels >= 0).sum().float()
    if count_globally:
        dist.all_reduce(tokens)
        tokens /= world.size
    (nn.functional.cross_entropy(model(batch), labels, reduction="sum") / tokens).backward()
    assert_parity(reference, model)  # reported: weight: on ranks 0-1, the gradient differs


def faulty(world):
    train(world, count_globally=False)


def fixed(world):
    train(world, count_globally=True)
