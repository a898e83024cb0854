"""A prefetched batch is freed while in use, and the copy stream reuses its memory."""

import torch

RANKS = 1
OPTIONS = {"sanitize": True}


def faulty(world):
    gpu = torch.get_device_module(world.device)
    copy, total = gpu.Stream(), torch.zeros(4, device=world.device)
    for step in range(3):
        with gpu.stream(copy):
            batch = torch.full((4,), float(step), device=world.device)  # reported
        gpu.current_stream().wait_stream(copy)
        total += batch  # reported
    assert total[0] == 3


def fixed(world):
    gpu = torch.get_device_module(world.device)
    copy, total = gpu.Stream(), torch.zeros(4, device=world.device)
    for step in range(3):
        with gpu.stream(copy):
            batch = torch.full((4,), float(step), device=world.device)
        gpu.current_stream().wait_stream(copy)
        batch.record_stream(gpu.current_stream())
        total += batch
    assert total[0] == 3
