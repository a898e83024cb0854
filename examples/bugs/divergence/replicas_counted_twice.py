"""The gradient norm is summed over ranks that hold the same gradients."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hyper_parallel.testing import assert_parity


def train(world, reduce_norm):
    reference = nn.Linear(5, 3, device=world.device)
    model = DistributedDataParallel(copy.deepcopy(reference))
    batch = torch.randn(8, 5, device=world.device)
    reference(batch).square().mean().backward()
    nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    model(batch.chunk(world.size)[world.rank]).square().mean().backward()
    square = sum(parameter.grad.square().sum() for parameter in model.parameters())
    if reduce_norm:
        dist.all_reduce(square)
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, square.sqrt())
    assert_parity(reference, model)  # reported: the gradient is 0.71 times the reference


def faulty(world):
    train(world, reduce_norm=True)


def fixed(world):
    train(world, reduce_norm=False)
