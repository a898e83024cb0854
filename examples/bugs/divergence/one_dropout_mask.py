"""Ranks that are seeded alike drop the same positions of different shards."""

import torch
from torch import nn

from hyper_parallel.testing import compare_activations


class ShardDropout(nn.Module):
    """Draws one mask for each seed, and lays them side by side."""

    def __init__(self, seeds):
        super().__init__()
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def forward(self, hidden):
        shape = len(hidden), hidden.shape[1] // len(self.generators)
        draws = torch.cat([torch.rand(shape, generator=g) for g in self.generators], dim=1)
        return 2 * hidden * (draws < 0.5).to(hidden.device)


def train(world, seed):
    reference = nn.ModuleDict({"dropout": ShardDropout(range(world.size))})
    model = nn.ModuleDict({"dropout": ShardDropout([seed])})
    hidden = torch.randn(6, 8, device=world.device)
    with compare_activations(reference, model):  # reported: dropout: on rank 1, the output
        reference.dropout(hidden)
        model.dropout(hidden.chunk(world.size, dim=1)[world.rank])


def faulty(world):
    train(world, seed=0)


def fixed(world):
    train(world, seed=world.rank)
