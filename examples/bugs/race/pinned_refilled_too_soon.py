"""The host refills its staging buffer while the last upload may still be reading it."""

import torch

RANKS = 1
OPTIONS = {"sanitize": True}


def faulty(world):
    staging, batches = torch.empty(4, pin_memory=True), torch.empty(2, 4, device=world.device)
    for step in range(2):
        staging.fill_(step)  # reported
        batches[step].copy_(staging, non_blocking=True)  # reported
    assert batches.sum() == 4


def fixed(world):
    gpu = torch.get_device_module(world.device)
    staging, batches = torch.empty(4, pin_memory=True), torch.empty(2, 4, device=world.device)
    uploaded = gpu.Event()
    for step in range(2):
        uploaded.synchronize()
        staging.fill_(step)
        batches[step].copy_(staging, non_blocking=True)
        uploaded.record()
    assert batches.sum() == 4
