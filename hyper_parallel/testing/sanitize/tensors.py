"""Find the memory behind tensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hyper_parallel.testing._torch import has_own_dispatch

# A view's offset, shape, strides and dtype. None is all of the storage.
Region = tuple[Any, torch.Size, tuple[int, ...], torch.dtype] | None

_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def storage_of(value: object) -> torch.UntypedStorage | None:
    """The storage of a strided tensor that holds its own data; None for anything else."""
    cls = type(value)
    if cls not in _ORDINARY and (not issubclass(cls, torch.Tensor) or has_own_dispatch(cls)):
        return None
    try:
        return value.untyped_storage()  # type: ignore[attr-defined]
    except RuntimeError:  # Sparse and other opaque layouts have none.
        return None


def mark_pinned(storage: torch.UntypedStorage) -> None:
    # Torch keeps a storage's Python object, and so its attributes, as long as the storage lives.
    storage._simulated_pinned = True  # type: ignore[attr-defined]


def is_pinned(storage: torch.UntypedStorage) -> bool:
    return hasattr(storage, "_simulated_pinned")


def plain_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """`tensor` itself, or those inside it if it is a wrapper such as a DTensor."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, name), torch.Tensor):
            yield from plain_tensors(inner)


def region_of(tensor: torch.Tensor) -> Region:
    try:
        return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    except RuntimeError:  # A nested tensor has no one shape.
        return None


def overlap(first: Region, second: Region) -> bool:
    """Whether two views of one storage share a byte. Interleaved columns do not."""
    if first is None or second is None:
        return not any(region and 0 in region[1] for region in (first, second))
    return bool(np.shares_memory(_Layout(first), _Layout(second)))


def around(whole: Region, part: Region) -> list[Region]:
    """What is left of a gapless view without a gapless part of it."""
    if whole is None or part is None or not overlap(whole, part):
        return [whole]
    start, end = whole[0], whole[0] + whole[1].numel()
    sides = (start, part[0]), (part[0] + part[1].numel(), end)
    return [(low, torch.Size([high - low]), (1,), whole[3]) for low, high in sides if high > low]


class _Layout:
    """A region as numpy sees arrays. Its made-up address is compared, and never read."""

    def __init__(self, region: tuple[Any, torch.Size, tuple[int, ...], torch.dtype]) -> None:
        offset, shape, strides, dtype = region
        self.__array_interface__ = {
            "version": 3,
            "data": (4096 + offset * dtype.itemsize, True),
            "typestr": f"|V{dtype.itemsize}",
            "shape": tuple(shape),
            "strides": tuple(stride * dtype.itemsize for stride in strides),
        }
