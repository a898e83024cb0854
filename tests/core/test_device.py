import pytest
import torch

from hyper_parallel.core import device

CPU = torch.device("cpu")


def test_handle_by_name_device_and_default():
    assert device.get_device_handle("cpu") is device.get_device_handle(CPU) is torch.cpu
    assert device.get_device_handle("cuda:1") is torch.cuda
    accelerator = torch.accelerator.current_accelerator(check_available=True) or CPU
    assert device.get_device_handle() is getattr(torch, accelerator.type)


@pytest.mark.parametrize("name", ["tpu", "nn", ""])
def test_unknown_device_is_named(name):
    with pytest.raises(RuntimeError, match=f"no device module for '{name}'"):
        device.get_device_handle(name)


def test_a_copy_on_a_side_stream_needs_no_accelerator():
    source, host = torch.arange(6.0), device.pinned_empty(6, torch.float32, CPU)
    main, side = device.current_stream(CPU), device.new_stream(CPU, priority=-1)
    side.wait_event(device.record_event(CPU))
    with device.use_stream(CPU, side):
        assert device.current_stream(CPU) is side
        host.copy_(source, non_blocking=True)
        device.record_stream(source, side)
    device.record_event(CPU, side).synchronize()
    device.synchronize(CPU)
    assert device.current_stream(CPU) is main
    assert host.tolist() == [0, 1, 2, 3, 4, 5]


def test_streams_are_looked_up_at_each_use(monkeypatch):
    device.new_stream(CPU)
    replacement = type("Replacement", (torch.cpu.Stream,), {})
    monkeypatch.setattr(torch.cpu, "Stream", replacement)
    assert isinstance(device.new_stream(CPU), replacement)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="pinning works here")
def test_an_accelerator_never_gets_pageable_memory():
    with pytest.raises(RuntimeError):
        device.pinned_empty((2, 3), torch.float32, torch.device("cuda"))
