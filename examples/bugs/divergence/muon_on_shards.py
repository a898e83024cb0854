"""Muon orthogonalises each rank's rows, and not the whole matrix."""

import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel.testing import assert_parity

RANKS = 4


def muon_step(weight, gradient):
    parameter = nn.Parameter(weight.clone())
    parameter.grad = gradient.clone()
    torch.optim.Muon([parameter], lr=0.02).step()
    return parameter


def train(world, gather_first):
    weight, gradient = torch.randn(2, 16, 8, device=world.device)
    reference = muon_step(weight, gradient)
    own = weight.chunk(world.size)[world.rank], gradient.chunk(world.size)[world.rank]

    def gathered(shard):
        whole = torch.empty_like(weight)
        dist.all_gather(list(whole.chunk(world.size)), shard.detach())
        return whole

    stepped = muon_step(*map(gathered, own)) if gather_first else gathered(muon_step(*own))
    stepped.grad = gradient
    assert_parity({"weight": reference}, {"weight": stepped})  # reported: the value differs


def faulty(world):
    train(world, gather_first=False)


def fixed(world):
    train(world, gather_first=True)
