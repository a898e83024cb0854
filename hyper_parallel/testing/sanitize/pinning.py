"""Pinned memory for a CPU rank, where it stands for the host's and all else for the device's."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from hyper_parallel.testing._torch import hidden_from_dynamo, treat_as_builtin, unregister
from hyper_parallel.testing.sanitize.patching import StandIn, apply_patches
from hyper_parallel.testing.sanitize.streams import ACCELERATOR_PATCHES, STREAM_PATCHES
from hyper_parallel.testing.sanitize.tensors import (
    is_pinned,
    mark_pinned,
    plain_tensors,
    storage_of,
)

_FACTORIES = {
    torch: """
        empty empty_like empty_strided empty_permuted zeros zeros_like ones ones_like full full_like
        rand rand_like randn randn_like randint randint_like randperm arange linspace logspace eye
        tensor scalar_tensor normal""",
    torch.Tensor: "new_empty new_empty_strided new_zeros new_ones new_full new_tensor",
}


class _PinnedFactory(threading.local):
    """While one runs, what it allocates is not device memory, though it is not marked yet."""

    running = False


pinned_factory = _PinnedFactory()


@hidden_from_dynamo
def _make_pinned(factory: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    outer, pinned_factory.running = pinned_factory.running, True
    try:
        tensor = factory(*args, **kwargs)
    finally:
        pinned_factory.running = outer
    if tensor.device.type != "cpu":
        raise RuntimeError(f"only CPU tensors can be pinned, and this one is on {tensor.device}")
    for plain in plain_tensors(tensor):
        if (storage := storage_of(plain)) is not None:
            mark_pinned(storage)
    return tensor


class _Factory(StandIn):
    """Wrapped here and not in the dispatcher, where every operator's allocations would pay."""

    @hidden_from_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs and kwargs.pop("pin_memory", False):
            return _make_pinned(self.original, *args, **kwargs)
        return self.original(*args, **kwargs)


_FACTORY_PATCHES = [
    (owner, name, _Factory(getattr(owner, name)))
    for owner, names in _FACTORIES.items()
    for name in names.split()
]


@hidden_from_dynamo
def _pin_memory_kernel(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    return _make_pinned(tensor.clone)


@hidden_from_dynamo
def _is_pinned_kernel(tensor: torch.Tensor, device: object = None) -> bool:
    return is_pinned(tensor.untyped_storage())


@contextlib.contextmanager
def simulated_pinning() -> Iterator[None]:
    """Let code written for an accelerator pin memory and use streams, with no accelerator."""
    with contextlib.ExitStack() as stack:
        library = torch.library.Library("aten", "IMPL")
        stack.callback(unregister, library)
        library.impl("_pin_memory", _pin_memory_kernel, "CPU")
        library.impl("is_pinned", _is_pinned_kernel, "CPU")
        for _, _, factory in _FACTORY_PATCHES:
            treat_as_builtin(factory, factory.original)
        apply_patches(stack, [*_FACTORY_PATCHES, *STREAM_PATCHES, *ACCELERATOR_PATCHES])
        yield
