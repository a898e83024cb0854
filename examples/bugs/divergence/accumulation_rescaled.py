"""Dividing `.grad` after each microbatch also divides what earlier ones left there."""

import copy

import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel.testing import assert_parity


def train(world, divide_grad):
    reference = nn.Linear(5, 3, device=world.device)
    model = copy.deepcopy(reference)
    batch = torch.randn(8, 5, device=world.device)
    reference(batch).square().mean().backward()
    for microbatch in batch.chunk(world.size)[world.rank].chunk(2):
        loss = model(microbatch).square().mean()
        (loss if divide_grad else loss / 2).backward()
        if divide_grad:
            for parameter in model.parameters():
                parameter.grad /= 2
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= world.size
    assert_parity(reference, model)  # reported: weight: on ranks 0-1, the gradient differs


def faulty(world):
    train(world, divide_grad=True)


def fixed(world):
    train(world, divide_grad=False)
