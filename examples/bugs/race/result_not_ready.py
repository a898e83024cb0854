"""The default stream uses the result of a collective that ran on a side stream."""

import torch
import torch.distributed as dist

OPTIONS = {"sanitize": True}


def faulty(world):
    gpu = torch.get_device_module(world.device)
    communication = gpu.Stream()
    gradient = torch.ones(4, device=world.device)
    communication.wait_stream(gpu.current_stream())
    with gpu.stream(communication):
        dist.all_reduce(gradient)  # reported
    assert gradient.sum() == 8  # reported


def fixed(world):
    gpu = torch.get_device_module(world.device)
    communication = gpu.Stream()
    gradient = torch.ones(4, device=world.device)
    communication.wait_stream(gpu.current_stream())
    with gpu.stream(communication):
        dist.all_reduce(gradient)
    gpu.current_stream().wait_stream(communication)
    assert gradient.sum() == 8
