"""Find accelerators, and share them out among the processes of this user that run ranks."""

import contextlib
import fcntl
import functools
import importlib
import os
import tempfile
import time
from pathlib import Path
from typing import IO

from hyper_parallel.testing.options import Options

_VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}

# A lock on a file stands for each device that this process holds. It ends with the process.
_held: dict[str, IO[str]] = {}


class TooFewDevices(RuntimeError):
    """The message is one line that names the cause."""


@functools.cache
def _visible(device_type: str) -> tuple[list[str], str]:
    """The names of the devices that may be used, and why there are no more."""
    import torch

    if device_type == "npu":
        try:
            importlib.import_module("torch_npu")
        except ImportError as error:
            cause = str(error).splitlines()[0]
            return [], f"torch_npu does not load ({cause}); install the `npu` extra and CANN"
    elif not torch.backends.cuda.is_built():
        return [], f"torch {torch.__version__} was built without CUDA"
    count = torch.get_device_module(device_type).device_count()
    variable = _VISIBLE[device_type]
    if variable in os.environ:
        names = [name.strip() for name in os.environ[variable].split(",")][:count]
        return names, f"{variable}={os.environ[variable]} leaves {count}"
    why = f"this machine has {count}" if count else "no driver or no device was found"
    return [str(index) for index in range(count)], why


def needed(options: Options, size: int) -> int:
    if options.device_type == "cpu":
        return 0
    return 1 if options.backend == "fake" else size


def check(options: Options, size: int) -> None:
    if count := needed(options, size):
        names, why = _visible(options.device_type)
        if len(names) < count:
            plural = "s" if count > 1 else ""
            raise TooFewDevices(
                f"{options.backend} needs {count} {options.device_type} device{plural}, but {why}"
            )


def _open(name: str) -> IO[str]:
    directory = Path(tempfile.gettempdir(), f"hyper-parallel-devices-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    return (directory / name.replace("/", "_")).open("w")


def _try_lock(name: str) -> IO[str] | None:
    file = _open(name)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def held() -> int:
    return len(_held)


def acquire(options: Options, size: int) -> dict[str, str]:
    """Wait for devices that no other process holds. Return the variable that shows only those."""
    check(options, size)
    count, device_type = needed(options, size), options.device_type
    if not count:
        return {}
    if len(_held) < count:
        release()
        # One process gathers at a time, so no two can each hold half of what they need.
        with _open("queue") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            while not _gather(device_type, count):
                time.sleep(0.05)
    return {_VISIBLE[device_type]: ",".join(list(_held)[:count])}


def _gather(device_type: str, count: int) -> bool:
    for name in _visible(device_type)[0]:
        wanted = len(_held) < count and name not in _held
        if wanted and (file := _try_lock(f"{device_type}-{name}")):
            _held[name] = file
    return len(_held) == count


def wanted_elsewhere() -> bool:
    """Whether this process holds devices while another waits for some."""
    if not _held:
        return False
    with _try_lock("queue") or contextlib.nullcontext() as queue:
        return queue is None


def release() -> None:
    while _held:
        _held.popitem()[1].close()
