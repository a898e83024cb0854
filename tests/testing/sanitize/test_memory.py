import copy
import io
import types

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from hyper_parallel.testing.sanitize.memory import MemoryMeter
from tests.testing.sanitize.helpers import sanitizer


def block(nbytes, **options):
    return torch.zeros(nbytes, dtype=torch.uint8, **options)


def test_the_peak_counts_storages_that_are_live_together():
    old = block(5000)
    with sanitizer(), MemoryMeter("cpu") as outer:
        first = block(1000)
        first[:10].view(2, 5).add_(1), old.add_(1)
        with MemoryMeter("cpu") as inner:
            block(300), block(1000, device="meta")
        del first
        block(1200)
    block(9000)
    assert (outer.peak_bytes, inner.peak_bytes) == (1300, 300)


def test_freeing_older_tensors_makes_room():
    old, weight = block(1000), torch.ones(100, requires_grad=True)
    (weight * 2).sum().backward()
    with MemoryMeter("cpu") as meter:
        del old
        weight.grad = None
        block(1500)
    assert meter.peak_bytes == 100


def test_storages_made_outside_any_operator():
    old, saved = block(1000), io.BytesIO()
    torch.save(old, saved)
    saved.seek(0)
    with MemoryMeter("cpu") as meter:
        twin = copy.deepcopy(old)
        assert 1000 <= meter.peak_bytes < 1010  # Torch makes a few bytes of its own.
        torch.equal(torch.load(saved), twin)
    assert 2000 <= meter.peak_bytes < 2010


def test_resizing():
    old, shrunk = block(0), block(400)
    with MemoryMeter("cpu") as meter:
        shrunk.untyped_storage().resize_(0)
        for _ in range(2):
            old.untyped_storage().resize_(1000)
            old.untyped_storage().resize_(0)
        assert meter.peak_bytes == 600
        old.resize_(2000)
        assert meter.peak_bytes == 1600
        torch.add(old, 1, out=block(0))
    assert meter.peak_bytes == 3600


def test_backward_frees_what_forward_saved():
    x = weight = torch.ones(1000, requires_grad=True)
    for _ in range(10):
        x = x.sin()
    loss = x.sum()
    with MemoryMeter("cpu") as meter:
        loss.backward()
        assert 8000 <= meter.peak_bytes < 8100
        block(40_000)  # Nine saved activations have gone, and one gradient has come.
    assert meter.peak_bytes < 8100 and weight.grad is not None


def test_wrapper_subclasses_count_their_inner_tensors():
    pair = TwoTensor(block(100), block(100))
    with MemoryMeter("cpu") as meter:
        pair + pair
    assert meter.peak_bytes == 200


def test_pinned_memory_is_the_host_s(pinning):
    x = block(1000)
    with MemoryMeter("cpu") as meter:
        host = block(1000, pin_memory=True)
        host.copy_(x.pin_memory())
        host.untyped_storage().resize_(2000)
        torch.tensor([1.0, 2.0])
    assert meter.peak_bytes == 8


def test_an_accelerator_is_read_from_its_allocator(monkeypatch):
    state = types.SimpleNamespace(level=100, peak=900)

    def allocate(nbytes):
        state.level += nbytes
        state.peak = max(state.peak, state.level)

    module = types.SimpleNamespace(
        memory_allocated=lambda device: state.level,
        max_memory_allocated=lambda device: state.peak,
        reset_peak_memory_stats=lambda device: setattr(state, "peak", state.level),
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    with MemoryMeter("cuda:0") as outer:
        allocate(50), allocate(-50)
        with MemoryMeter("cuda:0") as inner:
            allocate(20)
            assert inner.peak_bytes == 20
    allocate(1000)
    assert (outer.peak_bytes, inner.peak_bytes) == (50, 20)


def test_a_refused_resize_is_not_counted():
    x = torch.frombuffer(bytearray(8), dtype=torch.uint8)
    with MemoryMeter("cpu") as meter, pytest.raises(RuntimeError, match="not resizable"):
        x.untyped_storage().resize_(100)
    assert meter.peak_bytes == 0
