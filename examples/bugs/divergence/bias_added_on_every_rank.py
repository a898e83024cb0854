"""A row-parallel layer adds its bias before the sum, and so once for each rank."""

import copy

import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel.testing import compare_activations


class RowParallel(nn.Module):
    def __init__(self, whole, world, bias_first):
        super().__init__()
        self.columns = slice(world.rank, None, world.size)
        self.weight, self.bias = whole.weight.detach()[:, self.columns], whole.bias.detach()
        self.bias_first = bias_first

    def forward(self, hidden):
        term = hidden[:, self.columns] @ self.weight.T
        if self.bias_first:
            term += self.bias
        dist.all_reduce(term)
        return term if self.bias_first else term + self.bias


def run(world, bias_first):
    layers = {"up": nn.Linear(4, 8), "down": nn.Linear(8, 4), "head": nn.Linear(4, 2)}
    reference = nn.ModuleDict(layers).to(world.device)
    model = copy.deepcopy(reference)
    model["down"] = RowParallel(reference.down, world, bias_first)
    batch = torch.randn(5, 4, device=world.device)
    with compare_activations(reference, model), torch.no_grad():  # reported: divergence: down:
        for net in (reference, model):
            net.head(net.down(net.up(batch)))


def faulty(world):
    run(world, bias_first=True)


def fixed(world):
    run(world, bias_first=False)
