"""Predictions are gathered without padding, and the last rank has fewer."""

import torch
import torch.distributed as dist


def faulty(world):
    predictions = torch.ones(3 if world.rank == 1 else 4, device=world.device)
    gathered = [torch.empty_like(predictions) for _ in range(world.size)]
    dist.all_gather(gathered, predictions)  # reported
    assert torch.cat(gathered).sum() == 7


def fixed(world):
    predictions = torch.ones(3 if world.rank == 1 else 4, device=world.device)
    predictions = torch.nn.functional.pad(predictions, (0, 4 - len(predictions)))
    gathered = [torch.empty_like(predictions) for _ in range(world.size)]
    dist.all_gather(gathered, predictions)
    assert torch.cat(gathered).sum() == 7
