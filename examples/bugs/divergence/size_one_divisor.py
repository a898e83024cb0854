"""The shard group has one rank, and the shortcut for it skips the division."""

import copy

import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel.testing import assert_parity


def train(world, divide_always):
    mesh = world.mesh(replicate=2, shard=1)
    reference = nn.Linear(5, 3, device=world.device)
    model = copy.deepcopy(reference)
    batch = torch.randn(6, 5, device=world.device)
    reference(batch).square().mean().backward()
    model(batch.chunk(2)[world.rank]).square().mean().backward()
    for parameter in model.parameters():
        if mesh["shard"].size() > 1 or divide_always:
            parameter.grad /= mesh.size()
        for axis in ("shard", "replicate"):
            dist.all_reduce(parameter.grad, group=mesh.get_group(axis))
    assert_parity(reference, model)  # reported: the gradient is 2.00 times the reference


def faulty(world):
    train(world, divide_always=False)


def fixed(world):
    train(world, divide_always=True)
