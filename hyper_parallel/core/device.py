"""What differs by device: streams, events and pinned memory.

With these, an algorithm runs the same lines on a CPU, whose streams and events are stubs, as on
an accelerator. Everything is looked up in torch at the time of use and nothing is cached, so a
device module may be replaced while the process runs.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

# Each device module has classes of its own, with no common base.
Stream = Any
Event = Any


def get_device_handle(device_type: str | torch.device | None = None) -> Any:
    """`torch.cuda`, `torch.npu` or `torch.cpu`; by default, the current accelerator's."""
    if device_type is None:
        device_type = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    name = device_type.partition(":")[0] if isinstance(device_type, str) else device_type.type
    handle = getattr(torch, name, None)
    if not hasattr(handle, "device_count"):
        raise RuntimeError(
            f"torch has no device module for {name!r}; "
            "check the name, or import the package that adds it, such as torch_npu"
        )
    return handle


def new_stream(device: torch.device, priority: int = 0) -> Stream:
    """A side stream on `device`. A lower `priority` runs sooner."""
    where = {} if device.type == "cpu" else {"device": device}
    return get_device_handle(device).Stream(priority=priority, **where)


def current_stream(device: torch.device) -> Stream:
    return get_device_handle(device).current_stream(device)


def use_stream(device: torch.device, stream: Stream) -> contextlib.AbstractContextManager[Any]:
    """A context in which work for `device` is queued on `stream`."""
    return get_device_handle(device).stream(stream)


def record_event(device: torch.device, stream: Stream | None = None) -> Event:
    """An event after all that is queued on `stream`, by default the current one.

    A stream waits for it with `stream.wait_event(event)`, the host with `event.synchronize()`.
    """
    event = get_device_handle(device).Event()
    event.record(current_stream(device) if stream is None else stream)
    return event


def synchronize(device: torch.device) -> None:
    """Make the host wait for every stream of `device`."""
    get_device_handle(device).synchronize(device)


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    """Keep `tensor`'s memory from being reused until `stream` has done its queued work."""
    try:
        tensor.record_stream(stream)
    except (RuntimeError, TypeError):
        if not tensor.is_cpu:  # Stub streams run nothing late, and torch refuses them.
            raise


def pinned_empty(
    size: int | Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """An uninitialised host buffer for asynchronous copies to and from `device`.

    Fill and read it with `copy_`: when `device` is the CPU, `to` returns an alias.
    """
    shape = (size,) if isinstance(size, int) else size
    try:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    except RuntimeError:
        if device.type != "cpu":  # Pinning takes an accelerator, and a CPU does not need it.
            raise
        return torch.empty(shape, dtype=dtype, device="cpu")


def host_empty(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host memory that no asynchronous copy will touch, so pageable beside an accelerator.

    When `device` is the CPU, pinning is all that sets host memory apart from device memory.
    """
    if device.type == "cpu":
        return pinned_empty(size, dtype, device)
    return torch.empty(size, dtype=dtype, device="cpu")
