"""The first and last stages each step their own copy of a tied weight."""

import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel.testing import assert_replicated


def train(world, share_gradient):
    weight = nn.Parameter(torch.randn(7, 4, device=world.device))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    tokens = torch.tensor([1, 5, 2], device=world.device)
    wire = torch.empty(3, 4, device=world.device)
    if world.rank == 0:
        hidden = nn.functional.embedding(tokens, weight)
        dist.send(hidden.detach(), 1)
        dist.recv(wire, 1)
        hidden.backward(wire)
    else:
        dist.recv(wire, 0)
        logits = wire.requires_grad_() @ weight.T
        nn.functional.cross_entropy(logits, tokens.roll(1)).backward()
        dist.send(wire.grad, 0)
    if share_gradient:
        dist.all_reduce(weight.grad)
    optimizer.step()
    assert_replicated({"embedding": weight})  # reported: embedding: replicas 0 and 1 differ


def faulty(world):
    train(world, share_gradient=False)


def fixed(world):
    train(world, share_gradient=True)
