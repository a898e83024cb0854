"""Under sequence parallelism, the norm's weight gets only this rank's tokens' gradient."""

import copy

import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel.testing import assert_parity


def train(world, reduced):
    reference = nn.ModuleDict({"norm": nn.RMSNorm(6), "proj": nn.Linear(6, 6)}).to(world.device)
    model = copy.deepcopy(reference)
    tokens = torch.randn(2, 8, 6, device=world.device)
    reference.proj(reference.norm(tokens)).square().sum().backward()
    model.proj(model.norm(tokens.chunk(world.size, dim=1)[world.rank])).square().sum().backward()
    for name in reduced:
        for parameter in model[name].parameters():
            dist.all_reduce(parameter.grad)
    assert_parity(reference, model)  # reported: divergence: norm.weight


def faulty(world):
    train(world, reduced=["proj"])


def fixed(world):
    train(world, reduced=["norm", "proj"])
