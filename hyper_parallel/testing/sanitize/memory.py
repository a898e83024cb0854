"""Peak device memory inside a `with` block."""

import gc
import weakref
from typing import Any, ClassVar

import torch

from hyper_parallel.testing._torch import hidden_from_dynamo, without_torch_function
from hyper_parallel.testing.sanitize.observer import Observer, results
from hyper_parallel.testing.sanitize.operators import Operator
from hyper_parallel.testing.sanitize.tensors import is_pinned, storage_of


class MemoryMeter:
    """`peak_bytes` is the most device memory that was live inside, above the level at entry.

    On the CPU, every tensor that is not pinned counts as device memory.
    """

    def __init__(self, device: torch.device | str) -> None:
        self._device = torch.device(device)
        self._gauge: _StorageGauge | _AllocatorGauge | None = None

    @property
    def peak_bytes(self) -> int:
        return self._gauge.peak if self._gauge else 0

    def __enter__(self) -> "MemoryMeter":
        gc.collect()  # Or older garbage would lower the level at some arbitrary moment.
        on_cpu = self._device.type == "cpu"
        self._gauge = _StorageGauge() if on_cpu else _AllocatorGauge(self._device)
        self._gauge.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._gauge:
            self._gauge.__exit__(*exception)


class _Counted(weakref.ref):
    __slots__ = ("key", "nbytes")

    key: int
    nbytes: int


class _StorageGauge(Observer):
    """Follows each CPU storage from the operator that returns it until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._level = 0
        self._counted: dict[int, _Counted] = {}
        with without_torch_function():
            for item in gc.get_objects():
                if type(item) is torch.UntypedStorage:
                    self._count(item, is_new=False)
                elif issubclass(type(item), torch.Tensor):
                    self._count(storage_of(item), is_new=False)
                    if item.is_leaf:  # A gradient may have no Python object yet.
                        self._count(storage_of(item.grad), is_new=False)

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._counted.clear()

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # An input not met before is older than the meter: autograd alone was holding it.
        inputs = operator.tensors(args, kwargs)
        for tensor, _ in inputs:
            self._count(storage_of(tensor), is_new=False)
        result = operator.call(*args, **kwargs)
        for tensor in (*results(result), *(tensor for tensor, written in inputs if written)):
            self._count(storage_of(tensor), is_new=True)
        return result

    def resized(self, storage: torch.UntypedStorage, before: int, after: int) -> None:
        self._count(storage, is_new=False)
        if counted := self._counted.get(id(storage)):
            counted.nbytes = before
            self._reallocate(counted, after)

    def _count(self, storage: torch.UntypedStorage | None, is_new: bool) -> None:
        if storage is None:
            return
        counted = self._counted.get(id(storage))
        if counted is None:
            if storage.device.type != "cpu" or is_pinned(storage):
                return
            counted = self._counted[id(storage)] = _Counted(storage, self._freed)
            counted.key = id(storage)
            counted.nbytes = 0 if is_new else storage.nbytes()
        if is_new and storage.nbytes() != counted.nbytes:
            self._reallocate(counted, storage.nbytes())

    def _reallocate(self, counted: _Counted, nbytes: int) -> None:
        self.peak = max(self.peak, self._level + nbytes)  # The old bytes live until copied.
        self._level += nbytes - counted.nbytes
        counted.nbytes = nbytes

    @hidden_from_dynamo
    def _freed(self, counted: _Counted) -> None:
        self._counted.pop(counted.key, None)
        self._level -= counted.nbytes


class _AllocatorGauge:
    """Reads an accelerator's allocator, whose one peak counter all open gauges must share."""

    _open: ClassVar[weakref.WeakSet["_AllocatorGauge"]] = weakref.WeakSet()

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._base = self._highest = self._module.memory_allocated(device)

    @property
    def peak(self) -> int:
        if self in self._open:
            self._sample()
        return self._highest - self._base

    def _sample(self) -> None:
        self._highest = max(self._highest, self._module.max_memory_allocated(self._device))

    def __enter__(self) -> None:
        for gauge in self._open:
            gauge._sample()
        self._module.reset_peak_memory_stats(self._device)
        self._open.add(self)

    def __exit__(self, *exception: Any) -> None:
        self._sample()
        self._open.discard(self)
