"""The last microbatch also runs under `no_sync`, so no gradient is ever reduced."""

import copy

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hyper_parallel.testing import assert_parity


def train(world, unsynced):
    reference = nn.Linear(5, 3, device=world.device)
    model = DistributedDataParallel(copy.deepcopy(reference))
    batch = torch.randn(8, 5, device=world.device)
    reference(batch).square().mean().backward()
    microbatches = batch.chunk(world.size)[world.rank].chunk(2)
    with model.no_sync():
        for microbatch in microbatches[:unsynced]:
            (model(microbatch).square().mean() / 2).backward()
    for microbatch in microbatches[unsynced:]:
        (model(microbatch).square().mean() / 2).backward()
    assert_parity(reference, model)  # reported: their mean fits the reference: never reduced?


def faulty(world):
    train(world, unsynced=2)


def fixed(world):
    train(world, unsynced=1)
