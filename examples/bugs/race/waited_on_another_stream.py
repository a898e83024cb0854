"""`wait()` holds back only the current stream, and it was called on the side stream."""

import torch
import torch.distributed as dist

OPTIONS = {"sanitize": True}


def faulty(world):
    gpu = torch.get_device_module(world.device)
    side = gpu.Stream()
    x = torch.ones(4, device=world.device)
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        work = dist.all_reduce(x, async_op=True)  # reported
        work.wait()
    assert x.sum() == 8  # reported


def fixed(world):
    gpu = torch.get_device_module(world.device)
    side = gpu.Stream()
    x = torch.ones(4, device=world.device)
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        work = dist.all_reduce(x, async_op=True)
    work.wait()
    assert x.sum() == 8
