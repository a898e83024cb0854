"""A side stream starts on a tensor that the default stream may still be computing."""

import torch

RANKS = 1
OPTIONS = {"sanitize": True}


def faulty(world):
    gpu = torch.get_device_module(world.device)
    side = gpu.Stream()
    x = torch.ones(4, device=world.device)  # reported
    with gpu.stream(side):
        y = x * 2  # reported
    gpu.current_stream().wait_stream(side)
    assert y[0] == 2


def fixed(world):
    gpu = torch.get_device_module(world.device)
    side = gpu.Stream()
    x = torch.ones(4, device=world.device)
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        y = x * 2
    gpu.current_stream().wait_stream(side)
    assert y[0] == 2
