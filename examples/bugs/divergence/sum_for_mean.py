"""Gradients are summed over the ranks, where the loss needs their mean."""

import copy

import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel.testing import assert_parity

RANKS = 4


def train(world, divisor):
    reference = nn.Linear(5, 3, device=world.device)
    model = copy.deepcopy(reference)
    batch = torch.randn(8, 5, device=world.device)
    reference(batch).square().mean().backward()
    model(batch.chunk(world.size)[world.rank]).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= divisor
    assert_parity(reference, model)  # reported: 4.00 times the reference, the size of the group


def faulty(world):
    train(world, divisor=1)


def fixed(world):
    train(world, divisor=world.size)
