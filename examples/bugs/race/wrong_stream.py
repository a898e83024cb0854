"""The default stream waits for the download stream, where it meant the upload stream."""

import torch

RANKS = 1
OPTIONS = {"sanitize": True}


def faulty(world):
    gpu = torch.get_device_module(world.device)
    upload, download = gpu.Stream(), gpu.Stream()
    with gpu.stream(upload):
        batch = torch.ones(4, device=world.device)  # reported
    gpu.current_stream().wait_stream(download)
    assert batch.sum() == 4  # reported
    download.synchronize()


def fixed(world):
    gpu = torch.get_device_module(world.device)
    upload, download = gpu.Stream(), gpu.Stream()
    with gpu.stream(upload):
        batch = torch.ones(4, device=world.device)
    gpu.current_stream().wait_stream(upload)
    assert batch.sum() == 4
    download.synchronize()
