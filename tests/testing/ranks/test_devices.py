import multiprocessing
import time

import pytest
import torch

from hyper_parallel.testing.options import Options
from hyper_parallel.testing.ranks import devices

NCCL = Options(backend="nccl")


@pytest.fixture(autouse=True)
def three_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(devices, "_held", {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 2,GPU-abc")
    devices._visible.cache_clear()
    yield
    devices.release()
    devices._visible.cache_clear()


def test_only_visible_devices_are_used():
    assert devices.acquire(Options(), 8) == {}
    assert devices.acquire(Options(device="cuda"), 8) == {"CUDA_VISIBLE_DEVICES": "5"}
    assert devices.acquire(NCCL, 3) == {"CUDA_VISIBLE_DEVICES": "5,2,GPU-abc"}
    with pytest.raises(devices.TooFewDevices, match=r"needs 4 cuda devices, .* leaves 3$"):
        devices.acquire(NCCL, 4)


def test_two_processes_never_share_a_device():
    def other_worker(pipe):
        for size in (1, 2):
            pipe.recv()
            pipe.send(devices.acquire(NCCL, size)["CUDA_VISIBLE_DEVICES"])

    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=other_worker, args=(theirs,))
    worker.start()
    assert devices.acquire(NCCL, 2) == {"CUDA_VISIBLE_DEVICES": "5,2"}
    ours.send("one")
    assert ours.recv() == "GPU-abc" and not devices.wanted_elsewhere()
    ours.send("two")
    while not devices.wanted_elsewhere():
        time.sleep(0.01)
    assert not ours.poll(0.1)
    devices.release()
    assert len(set(ours.recv().split(","))) == 2
    worker.join()
