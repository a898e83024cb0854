"""Reduce in rank order, rounding after each step, so that results repeat bit for bit."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch

from hyper_parallel.testing import _torch

Buffer = bytes | bytearray | memoryview

_OPERATIONS = {
    "SUM": "add",
    "AVG": "add",
    "PREMUL_SUM": "add",
    "PRODUCT": "multiply",
    "MIN": "minimum",
    "MAX": "maximum",
    "BAND": "bitwise_and",
    "BOR": "bitwise_or",
    "BXOR": "bitwise_xor",
}
# numpy is quicker to call and starts no OpenMP pool, but lacks narrow floats or is slow on them.
_NUMPY_DTYPES = {dtype.name: dtype for dtype in map(numpy.dtype, "?BbhiqfdFD")}
# A block of the total stays in the cache while every rank's part is added to it.
_NUMPY_BLOCK_BYTES = 2**19
_TORCH_BLOCK_BYTES = 2**15


def reduce_into(total: Buffer, others: Sequence[Buffer], dtype: str, reduce_op: str) -> None:
    """Fold `others` into `total`, which holds the first rank's values."""
    native = dtype in _NUMPY_DTYPES
    fold, block = (_fold_numpy, _NUMPY_BLOCK_BYTES) if native else (_fold_torch, _TORCH_BLOCK_BYTES)
    if 0 < len(total) <= block:
        fold(total, others, dtype, reduce_op)
        return
    whole = memoryview(total)
    for start in range(0, len(total), block):
        span = slice(start, start + block)
        fold(whole[span], [other[span] for other in others], dtype, reduce_op)


def _fold_numpy(total: Buffer, others: Sequence[Buffer], dtype: str, reduce_op: str) -> None:
    kind = _NUMPY_DTYPES[dtype]
    operation = getattr(numpy, _OPERATIONS[reduce_op])
    values: Any = numpy.frombuffer(total, kind)
    with numpy.errstate(all="ignore"):
        for other in others:
            operation(values, numpy.frombuffer(other, kind), out=values)
        if reduce_op == "AVG":
            count = len(others) + 1
            if kind.kind in "fc":
                values /= count
            else:  # Integers round toward zero, as in NCCL.
                wide = values.astype(numpy.int64)
                values[:] = (wide - numpy.fmod(wide, count)) // count


def _fold_torch(total: Buffer, others: Sequence[Buffer], dtype: str, reduce_op: str) -> None:
    kind = getattr(torch, dtype)
    operation = getattr(torch, _OPERATIONS[reduce_op])
    with _torch.no_dispatch():
        values = torch.frombuffer(total, dtype=kind)
        for other in others:
            part = torch.frombuffer(bytearray(other), dtype=kind)
            values.copy_(operation(values.float(), part.float()))
        if reduce_op == "AVG":
            values.copy_(values.float() / (len(others) + 1))
