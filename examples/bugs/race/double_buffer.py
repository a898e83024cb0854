"""The copy stream refills a buffer that the step before last may still be reading."""

import torch

RANKS = 1
OPTIONS = {"sanitize": True}


def faulty(world):
    gpu = torch.get_device_module(world.device)
    copy, compute = gpu.Stream(), gpu.current_stream()
    buffers, total = torch.empty(2, 4, device=world.device), torch.zeros(4, device=world.device)
    copy.wait_stream(compute)
    for step in range(4):
        with gpu.stream(copy):
            buffers[step % 2].fill_(step)  # reported
        compute.wait_stream(copy)
        total += buffers[step % 2]  # reported
    assert total[0] == 6


def fixed(world):
    gpu = torch.get_device_module(world.device)
    copy, compute = gpu.Stream(), gpu.current_stream()
    buffers, total = torch.empty(2, 4, device=world.device), torch.zeros(4, device=world.device)
    consumed = [gpu.Event(), gpu.Event()]
    copy.wait_stream(compute)
    for step in range(4):
        copy.wait_event(consumed[step % 2])
        with gpu.stream(copy):
            buffers[step % 2].fill_(step)
        compute.wait_stream(copy)
        total += buffers[step % 2]
        consumed[step % 2].record(compute)
    assert total[0] == 6
