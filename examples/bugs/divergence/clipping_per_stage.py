"""Each pipeline stage clips by its own norm, and not by the whole model's."""

import copy

import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel.testing import assert_parity


def train(world, share_norm):
    reference = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(world.device)
    stage = copy.deepcopy(reference)[world.rank : world.rank + 1]
    batch = torch.randn(6, 4, device=world.device)
    reference(batch).square().sum().backward()
    nn.utils.clip_grad_norm_(reference.parameters(), 0.1)

    wire = torch.empty_like(batch)
    if world.rank == 0:
        hidden = stage(batch)
        dist.send(hidden.detach(), 1)
        dist.recv(wire, 1)
        hidden.backward(wire)
    else:
        dist.recv(wire, 0)
        stage(wire.requires_grad_()).square().sum().backward()
        dist.send(wire.grad, 0)
    square = sum(parameter.grad.square().sum() for parameter in stage.parameters())
    if share_norm:
        dist.all_reduce(square)
    nn.utils.clip_grads_with_norm_(stage.parameters(), 0.1, square.sqrt())
    assert_parity(reference, stage)  # reported: 0.weight: on rank 0, the gradient is


def faulty(world):
    train(world, share_norm=False)


def fixed(world):
    train(world, share_norm=True)
