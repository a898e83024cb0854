"""The event is recorded before the work that it should stand for."""

import torch

RANKS = 1
OPTIONS = {"sanitize": True}


def faulty(world):
    gpu = torch.get_device_module(world.device)
    side, ready = gpu.Stream(), gpu.Event()
    ready.record(side)
    with gpu.stream(side):
        weight = torch.ones(4, device=world.device)  # reported
    gpu.current_stream().wait_event(ready)
    assert weight.sum() == 4  # reported


def fixed(world):
    gpu = torch.get_device_module(world.device)
    side, ready = gpu.Stream(), gpu.Event()
    with gpu.stream(side):
        weight = torch.ones(4, device=world.device)
    ready.record(side)
    gpu.current_stream().wait_event(ready)
    assert weight.sum() == 4
