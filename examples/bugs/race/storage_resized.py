"""A parameter's storage is released while a side stream is still reading it."""

import torch

RANKS = 1
OPTIONS = {"sanitize": True}


def faulty(world):
    gpu = torch.get_device_module(world.device)
    side = gpu.Stream()
    weight = torch.ones(4, device=world.device)
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        backup = weight.clone()  # reported
    weight.untyped_storage().resize_(0)  # reported
    gpu.current_stream().wait_stream(side)
    assert backup[0] == 1


def fixed(world):
    gpu = torch.get_device_module(world.device)
    side = gpu.Stream()
    weight = torch.ones(4, device=world.device)
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        backup = weight.clone()
    gpu.current_stream().wait_stream(side)
    weight.untyped_storage().resize_(0)
    assert backup[0] == 1
