"""The values that a buffer holds until its result arrives, and how to know them again.

Floats hold a signalling NaN. Arithmetic in place quiets it, so the write shows in the bits, and
its payload passes to whatever is computed from it.
"""

import functools
import struct
import sys
from typing import Any

import numpy
import torch
from torch import Tensor

from hyper_parallel.testing import _torch
from hyper_parallel.testing.fake.rank import buffers

_PAYLOAD = 0x25C3E1
_FLOATS = {
    torch.float64: 0x7FF << 52 | _PAYLOAD << 29,
    torch.float32: 0xFF << 23 | _PAYLOAD,
    torch.bfloat16: 0xFF << 7 | _PAYLOAD >> 16,
    torch.float16: 0x1F << 10 | _PAYLOAD >> 13,
}
_OTHER_BYTE = 0xA5
# What is left of the payload in float32, float16 and bfloat16.
_PAYLOADS = {_PAYLOAD >> lost << lost for lost in (0, 13, 16)}
_INTEGERS = {int.from_bytes([_OTHER_BYTE] * size, "big", signed=True) for size in (4, 8)}
_PAGE_BYTES = 2**17


@functools.cache
def _page(dtype: torch.dtype) -> bytes:
    real = dtype.to_real()
    if real in _FLOATS:
        word = _FLOATS[real].to_bytes(real.itemsize, sys.byteorder)
    elif real is torch.bool:  # Neither all true nor all false.
        word = bytes([0, _OTHER_BYTE])
    else:
        word = bytes([0xFF if real.is_floating_point else _OTHER_BYTE])
    return word * (_PAGE_BYTES // len(word))


def poison(tensor: Tensor) -> None:
    page = _page(tensor.dtype)
    whole_pages, rest = divmod(tensor.nbytes, _PAGE_BYTES)
    buffers.write(tensor, [*[page] * whole_pages, page[:rest]])


def still_poison(tensor: Tensor) -> bool:
    page, memory = _page(tensor.dtype), buffers.read(tensor)
    starts = range(0, len(memory), _PAGE_BYTES)
    # `startswith` compares with memcmp, where `==` would go element by element.
    return all(page.startswith(memory[start : start + _PAGE_BYTES]) for start in starts)


def is_poisoned(value: Any) -> bool:
    """Whether a tensor, array or number bears the mark of poison. It is never a guess."""
    if isinstance(value, numpy.ndarray):
        return value.dtype.kind == "f" and any(map(is_poisoned, value[value != value][:1].tolist()))
    if isinstance(value, Tensor):
        if value.is_meta or value.is_sparse or _torch.has_own_dispatch(type(value)):
            return False
        if not value.numel() or not value.untyped_storage().nbytes():
            return False
        with _torch.no_dispatch():
            flat = value.detach().flatten()
            if value.is_floating_point() or value.is_complex():
                return any(map(is_poisoned, flat[flat.isnan()][:1].tolist()))
            if value.element_size() < 4:
                return value.nbytes > 2 and still_poison(flat)
            return is_poisoned(int(flat.min()))
    if isinstance(value, complex):
        return is_poisoned(value.real)
    if isinstance(value, float):
        (bits,) = struct.unpack("Q", struct.pack("d", value))
        return value != value and bits >> 29 & 0x3FFFFF in _PAYLOADS
    return value in _INTEGERS
