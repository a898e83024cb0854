"""A resume restores Adam's moments and not its step, so the bias correction restarts."""

import copy

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hyper_parallel.testing import assert_parity


def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def train(world, restore_step):
    reference = nn.Linear(5, 3, device=world.device)
    original = torch.optim.Adam(reference.parameters())
    first, second = torch.randn(2, 8, 5, device=world.device)
    step(reference, original, first)

    model = DistributedDataParallel(copy.deepcopy(reference))
    resumed = torch.optim.Adam(model.parameters())
    checkpoint = copy.deepcopy(original.state_dict())
    if not restore_step:
        for state in checkpoint["state"].values():
            state["step"].zero_()
    resumed.load_state_dict(checkpoint)
    step(reference, original, second)
    step(model, resumed, second.chunk(world.size)[world.rank])
    assert_parity(reference, model, optimizers=(original, resumed))  # reported: step is 1


def faulty(world):
    train(world, restore_step=False)


def fixed(world):
    train(world, restore_step=True)
