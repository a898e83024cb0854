"""Read and write a tensor's bytes behind the back of autograd and of dispatch modes.

`Tensor.numpy()` would do for most tensors, but it makes their storage unresizable for good.
"""

import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hyper_parallel.testing import _torch

_WRITABLE = 0x200
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def _in_place(tensor: Tensor) -> memoryview | None:
    if not tensor.is_cpu or tensor.is_sparse or not tensor.is_contiguous():
        return None
    if tensor.is_conj() or tensor.is_neg():
        return None
    nbytes = tensor.nbytes
    return _memory_view(tensor.data_ptr(), nbytes, _WRITABLE) if nbytes else memoryview(bytearray())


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
        copy.copy_(tensor.to_dense())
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
                tensor.data.copy_(values)


def join_into(target: memoryview, chunks: Sequence[bytes | memoryview]) -> None:
    start = 0
    for chunk in chunks:
        target[start : (start := start + len(chunk))] = chunk


def write(tensor: Tensor, chunks: Sequence[bytes | memoryview]) -> None:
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
