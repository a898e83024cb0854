"""The host logs a loss whose non-blocking copy may not have arrived."""

import torch

RANKS = 1
OPTIONS = {"sanitize": True}


def faulty(world):
    logged = torch.zeros(1, pin_memory=True)
    logged.copy_(torch.ones(1, device=world.device), non_blocking=True)  # reported
    assert logged.item() == 1  # reported


def fixed(world):
    gpu = torch.get_device_module(world.device)
    logged = torch.zeros(1, pin_memory=True)
    logged.copy_(torch.ones(1, device=world.device), non_blocking=True)
    gpu.current_stream().synchronize()
    assert logged.item() == 1
