"""The steps that change a placement on one axis. Each returns a new, contiguous tensor.

`size` is always the length of a dim before this axis cuts it.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel.core._torch import functional_collectives as ops

from .layout import Axis, chunk_span
from .placements import AVG, MAX, MIN, PRODUCT, NormPartial, Partial

# Every backend carries these. Other dtypes travel as bytes, or widened if they are reduced.
_PORTABLE = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int8, torch.uint8),
}


def _wait(result: Tensor) -> Tensor:
    return ops.wait_tensor.default(result)


def _to_wire(tensor: Tensor) -> Tensor:
    if tensor.dtype in _PORTABLE:
        return tensor.contiguous()
    flat = tensor.new_empty(tensor.shape).copy_(tensor).view(-1).view(torch.uint8)
    return flat.view(*tensor.shape, tensor.element_size())


def _from_wire(wire: Tensor, like: Tensor) -> Tensor:
    if wire.ndim == like.ndim:
        return wire
    return wire.view(-1).view(like.dtype).view(wire.shape[:-1])


def _pad(tensor: Tensor, dim: int, length: int) -> Tensor:
    if tensor.shape[dim] == length:
        return tensor
    shape = list(tensor.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([tensor, tensor.new_zeros(shape)], dim)


def _trim(tensor: Tensor, dim: int, length: int) -> Tensor:
    if tensor.shape[dim] == length:
        return tensor
    return tensor.narrow(dim, 0, length).clone(memory_format=torch.contiguous_format)


def _by_group_rank(pieces: Sequence, axis: Axis) -> list:
    return [pieces[axis.group_ranks.index(rank)] for rank in range(axis.size)]


def _by_position(pieces: Sequence, axis: Axis) -> list:
    return [pieces[rank] for rank in axis.group_ranks]


def _lengths(size: int, axis: Axis) -> list[int]:
    return [chunk_span(size, axis.size, index)[1] for index in range(axis.size)]


def _equal_pieces(tensor: Tensor, dim: int, axis: Axis) -> list[Tensor]:
    """The chunks of `dim`, padded to one length, in the group's order."""
    padded = _pad(tensor, dim, -(-tensor.shape[dim] // axis.size) * axis.size)
    return _by_group_rank(padded.tensor_split(axis.size, dim), axis)


def take_chunk(local: Tensor, axis: Axis, dim: int) -> Tensor:
    span = chunk_span(local.shape[dim], axis.size, axis.position)
    return local.narrow(dim, *span).clone(memory_format=torch.contiguous_format)


def make_term(local: Tensor, axis: Axis, partial: Partial) -> Tensor:
    """One rank keeps the values and the others hold the identity, which is exact in any dtype."""
    if axis.position == 0 or partial in (AVG, MAX, MIN):
        return local.clone(memory_format=torch.contiguous_format)
    return local.new_full(local.shape, partial is PRODUCT)


def all_gather(local: Tensor, axis: Axis, dim: int, size: int) -> Tensor:
    wire = _to_wire(_pad(local, dim, -(-size // axis.size)))
    stacked = _wait(ops.all_gather_into_tensor.default(wire, axis.size, axis.group.group_name))
    stacked = _from_wire(stacked, local)
    if dim == 0 and axis.in_order:
        return stacked if stacked.shape[0] == size else stacked[:size]
    ordered = _by_position(stacked.tensor_split(axis.size), axis)
    if size % axis.size:
        pairs = zip(ordered, _lengths(size, axis), strict=True)
        ordered = [piece.narrow(dim, 0, length) for piece, length in pairs]
    return torch.cat(ordered, dim).contiguous()


def all_to_all(local: Tensor, axis: Axis, joined: int, size: int, split: int) -> Tensor:
    """Join dim `joined` and cut dim `split`, sending no padding."""
    lengths = _lengths(local.shape[split], axis)
    sent = _by_group_rank(local.split_with_sizes(lengths, split), axis)
    if split == 0 and axis.in_order:
        flat = local.reshape(-1)
    elif lengths[0] == lengths[-1]:
        flat = torch.stack(sent).reshape(-1)
    else:
        flat = torch.cat([piece.reshape(-1) for piece in sent])
    shape = list(local.shape)
    shape[split] = lengths[axis.position]
    shapes = [[*shape[:joined], length, *shape[joined + 1 :]] for length in _lengths(size, axis)]
    counts = _by_group_rank(list(map(math.prod, shapes)), axis)
    wire = ops.all_to_all_single.default(
        _to_wire(flat), counts, [piece.numel() for piece in sent], axis.group.group_name
    )
    received = _from_wire(_wait(wire), flat)
    if joined == 0 and axis.in_order:
        return received.view(size, *shape[1:])
    pieces = _by_position(received.split_with_sizes(counts), axis)
    return torch.cat(list(map(Tensor.view, pieces, shapes)), joined).contiguous()


def _signed_power(tensor: Tensor, power: float) -> Tensor:
    return tensor.abs().pow(power).copysign(tensor)


def _flip_negatives(bits: Tensor) -> Tensor:
    """From the bits of floats to integers in the same order, and back."""
    limits = torch.iinfo(bits.dtype)
    return (bits >> limits.bits - 1).bitwise_and_(limits.max).bitwise_xor_(bits)


def _reduce(terms: Tensor, axis: Axis, partial: Partial, scatter: bool) -> Tensor:
    name, dtype = partial.reduce_op, terms.dtype
    if isinstance(partial, NormPartial):
        wide = terms.to(torch.promote_types(dtype, torch.float32))
        total = _reduce(_signed_power(wide, partial.power), axis, Partial(), scatter)
        return _signed_power(total, 1 / partial.power).to(dtype)
    if partial is AVG:
        return (_reduce(terms, axis, Partial(), scatter) / axis.size).to(dtype)
    if dtype.is_complex:
        if name != "sum":
            raise TypeError(f"{partial} cannot reduce {dtype}; only sum and avg can")
        parts = torch.view_as_real(terms)
        return torch.view_as_complex(_reduce(parts, axis, partial, scatter))
    if dtype not in _PORTABLE:
        wide = terms.to(torch.float32 if dtype.is_floating_point else torch.int64)
        return _reduce(wide, axis, partial, scatter).to(dtype)
    if dtype.is_floating_point and partial in (MAX, MIN):
        # Backends differ on whether these keep a NaN. As integers, NaNs can be made to win.
        wide = terms.to(torch.promote_types(dtype, torch.float32))
        keys = _flip_negatives(wide.view(torch.int64 if dtype is torch.float64 else torch.int32))
        keys.masked_fill_(terms.isnan(), getattr(torch.iinfo(keys.dtype), name))
        return _flip_negatives(_reduce(keys, axis, partial, scatter)).view(wide.dtype).to(dtype)
    wire, group = _to_wire(terms), axis.group.group_name
    if scatter:
        return _wait(ops.reduce_scatter_tensor.default(wire, name, axis.size, group))
    return _wait(ops.all_reduce.default(wire, name, group))


def all_reduce(local: Tensor, axis: Axis, partial: Partial) -> Tensor:
    return _reduce(local, axis, partial, scatter=False)


def reduce_scatter(local: Tensor, axis: Axis, partial: Partial, dim: int) -> Tensor:
    size = local.shape[dim]
    if dim or size % axis.size or not axis.in_order:
        local = torch.cat(_equal_pieces(local, dim, axis))
    piece = _reduce(local, axis, partial, scatter=True)
    return _trim(piece, dim, chunk_span(size, axis.size, axis.position)[1])


def broadcast(local: Tensor, axis: Axis, source: int) -> Tensor:
    wire = ops.broadcast.default(_to_wire(local), axis.group_ranks[source], axis.group.group_name)
    return _from_wire(_wait(wire), local)


def scatter(local: Tensor, axis: Axis, source: int, dim: int) -> Tensor:
    pieces = _equal_pieces(local, dim, axis)
    received = torch.empty_like(_to_wire(pieces[0]))
    sent = [_to_wire(piece) for piece in pieces] if axis.position == source else None
    dist.scatter(received, sent, group=axis.group, group_src=axis.group_ranks[source])
    length = chunk_span(local.shape[dim], axis.size, axis.position)[1]
    return _trim(_from_wire(received, local), dim, length)
