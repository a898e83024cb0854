"""Read and write a tensor's bytes behind the back of autograd and of dispatch modes.

`Tensor.numpy()` would do for most tensors, but it makes their storage unresizable for good.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hyper_parallel.testing import _torch

_WRITABLE = 0x200
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)
# One view of the whole address space. Slicing it is far quicker than a ctypes call per tensor.
_MEMORY = _view_of(("PyMemoryView_FromMemory", ctypes.pythonapi))(1, sys.maxsize, _WRITABLE)


def _in_place(tensor: Tensor) -> memoryview | None:
    if not tensor.is_cpu or tensor.is_sparse or not tensor.is_contiguous():
        return None
    if tensor.is_conj() or tensor.is_neg():
        return None
    start = tensor.data_ptr() - 1
    return _MEMORY[start : start + tensor.nbytes]


def _raw(tensor: Tensor) -> Tensor:
    """A copy of booleans would turn every other byte than 0 into 1."""
    return tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor


def _scratch(like: Tensor) -> tuple[bytearray, Tensor]:
    memory = bytearray(like.numel() * like.element_size())
    return memory, torch.frombuffer(memory, dtype=like.dtype).view(like.shape)


def read(tensor: Tensor) -> memoryview:
    """The elements in row-major order. The view is good only while `tensor` keeps its storage."""
    view = _in_place(tensor)
    if view is not None:
        return view
    if not tensor.numel():
        return memoryview(b"")
    with _torch.no_dispatch(), torch.no_grad():
        memory, copy = _scratch(tensor)
        _raw(copy).copy_(_raw(tensor.to_dense()))
    return memoryview(memory)


def overwrite(tensor: Tensor, fill: Callable[[memoryview], None]) -> None:
    """Have `fill` write every byte of the tensor."""
    view = _in_place(tensor)
    if view is not None:
        fill(view)
    elif tensor.numel():
        with _torch.no_dispatch(), torch.inference_mode(tensor.is_inference()), torch.no_grad():
            memory, values = _scratch(tensor)
            fill(memoryview(memory))
            if tensor.is_sparse:
                tensor.copy_(values.to_sparse(tensor.sparse_dim()))
            else:
                _raw(tensor.data).copy_(_raw(values))


def join_into(target: memoryview, chunks: Sequence[bytes | memoryview]) -> None:
    start = 0
    for chunk in chunks:
        target[start : (start := start + len(chunk))] = chunk


def write(tensor: Tensor, chunks: Sequence[bytes | memoryview]) -> None:
    view = _in_place(tensor)
    if view is not None and len(chunks) == 1:
        view[:] = chunks[0]
    else:
        overwrite(tensor, lambda target: join_into(target, chunks))


def dense_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The dims from outermost to innermost, if the elements fill one block with no gap."""
    shape, strides = tensor.shape, tensor.stride()
    order = sorted((d for d in range(len(shape)) if shape[d] != 1), key=lambda d: -strides[d])
    step = 1
    for dim in reversed(order):
        if strides[dim] != step:
            return None
        step *= shape[dim]
    return tuple(order)
