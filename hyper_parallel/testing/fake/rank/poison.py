"""The values that a buffer holds until its result arrives, and how to know them again.

Floats hold a signalling NaN. Arithmetic in place quiets it, so the write shows in the bits, and
its payload passes to whatever is computed from it.
"""

import ast
import functools
import math
import struct
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.testing import _torch
from hyper_parallel.testing.fake.rank import buffers
from hyper_parallel.testing.source import Site, is_user_file, syntax_at

_PAYLOAD = 0x25C3E1
_FLOATS = {
    torch.float64: 0x7FF << 52 | _PAYLOAD << 29,
    torch.float32: 0xFF << 23 | _PAYLOAD,
    torch.bfloat16: 0xFF << 7 | _PAYLOAD >> 16,
    torch.float16: 0x1F << 10 | _PAYLOAD >> 13,
}
_OTHER_BYTE = 0xA5
# What arithmetic makes of a poisoned integer is nearly always at least this large.
_ABSURD = {torch.int32: 2**26, torch.int64: 2**52}
_METADATA = {"shape", "size", "dtype", "device", "numel", "ndim", "dim", "requires_grad"}
_SEARCH_DEPTH = 3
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


def is_poisoned(value: Any, dtypes: set[torch.dtype]) -> bool:
    """Whether a tensor or number comes from a poisoned buffer of one of `dtypes`."""
    if isinstance(value, Tensor):
        if value.is_meta or value.is_sparse or _torch.has_own_dispatch(type(value)):
            return False
        if not value.numel() or not value.untyped_storage().nbytes():
            return False
        with _torch.no_dispatch():
            flat = value.detach().flatten()
            if value.is_floating_point() or value.is_complex():
                suspects = flat[flat.isnan()][:1].tolist()
            else:
                suspects = [int(extreme) for extreme in flat.long().aminmax()]
                if value.dtype in dtypes and value.element_size() < 4:
                    return _OTHER_BYTE in bytes(buffers.read(value)[:2]) and still_poison(value)
        return any(is_poisoned(suspect, dtypes) for suspect in suspects)
    if isinstance(value, complex):
        return is_poisoned(value.real, dtypes)
    if isinstance(value, float) and value != value:
        (bits,) = struct.unpack("Q", struct.pack("d", value))
        # Narrow floats keep too little of the payload to tell one NaN from another.
        narrow = any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes)
        return narrow or bits >> 29 & 0x3FFFFF == _PAYLOAD
    if isinstance(value, int | float):
        return any(_ABSURD.get(dtype, math.inf) <= abs(value) < 2**63 for dtype in dtypes)
    return False


def used_values(error: BaseException) -> Iterator[tuple[Site, list[Any], bool]]:
    """For each user frame of a failure, innermost first: its place, the values that it may have
    read, and whether it surely read them.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    places = traceback.extract_tb(error.__traceback__, limit=len(frames))
    innermost = True
    for frame, place in reversed(list(zip(frames, places, strict=True))):
        site = Site(place.filename, place.lineno or 0, place.name)
        if not is_user_file(site.file):
            continue
        nodes = list(_statement_at(site, getattr(place, "colno", None)))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        unread = {node.value for node in attributes if node.attr in _METADATA}
        names = {node.id for node in nodes if isinstance(node, ast.Name) and node not in unread}
        scope = {**frame.f_globals, **frame.f_locals}
        followed = {node.attr for node in attributes}
        names = names if nodes else set(frame.f_locals)  # There is no source.
        values = [leaf for name in names for leaf in _leaves(scope.get(name), followed)]
        # An outer frame may only have passed a value on.
        yield site, values, innermost and bool(nodes)
        innermost = False


def _statement_at(site: Site, column: int | None) -> Iterator[ast.AST]:
    statements = [node for node in syntax_at(site.file, site.line) if isinstance(node, ast.stmt)]
    begun = [
        s for s in statements if column is None or (s.lineno, s.col_offset) <= (site.line, column)
    ]
    return ast.walk(max(begun, key=lambda s: (s.lineno, s.col_offset))) if begun else iter(())


def _leaves(value: Any, attributes: set[str], depth: int = _SEARCH_DEPTH) -> Iterator[Any]:
    if isinstance(value, Tensor | int | float | complex):
        yield value
    if not depth:
        return
    if isinstance(value, Tensor):
        inner = [value.grad] if "grad" in attributes and value.is_leaf else []
    elif isinstance(value, list | tuple | dict):
        inner = list(value.values() if isinstance(value, dict) else value)
    elif isinstance(value, torch.nn.Module):
        inner = [*value.parameters(), *value.buffers()]
    else:
        fields = getattr(value, "__dict__", {})
        inner = [fields[name] for name in attributes if name in fields]
    for item in inner:
        yield from _leaves(item, attributes, depth - 1)
