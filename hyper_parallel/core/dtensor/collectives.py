"""The steps that change a placement on one axis. Each returns a new, contiguous tensor.

`size` is always the length of a dim before this axis cuts it.
"""

import math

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


def _by_group_rank(pieces: list, axis: Axis) -> list:
    return [pieces[axis.group_ranks.index(rank)] for rank in range(axis.size)]


def _equal_pieces(tensor: Tensor, dim: int, axis: Axis) -> list[Tensor]:
    """The chunks of `dim`, padded to one length, in the group's order."""
    padded = _pad(tensor, dim, -(-tensor.shape[dim] // axis.size) * axis.size)
    return _by_group_rank(list(padded.tensor_split(axis.size, dim)), axis)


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
    if dim == 0 and axis.group_ranks == sorted(axis.group_ranks):
        return stacked if stacked.shape[0] == size else stacked[:size]
    pieces = stacked.tensor_split(axis.size)
    ordered = [pieces[rank] for rank in axis.group_ranks]
    if size % axis.size:
        lengths = [chunk_span(size, axis.size, index)[1] for index in range(axis.size)]
        ordered = [piece.narrow(dim, 0, n) for piece, n in zip(ordered, lengths, strict=True)]
    return torch.cat(ordered, dim).contiguous()


def all_to_all(local: Tensor, axis: Axis, joined: int, size: int, split: int) -> Tensor:
    """Join dim `joined` and cut dim `split`, sending no padding."""
    spans = [chunk_span(local.shape[split], axis.size, index) for index in range(axis.size)]
    sent = _by_group_rank([local.narrow(split, *span).reshape(-1) for span in spans], axis)
    shapes = [list(local.shape) for _ in spans]
    for index, shape in enumerate(shapes):
        shape[joined] = chunk_span(size, axis.size, index)[1]
        shape[split] = spans[axis.position][1]
    counts = _by_group_rank([math.prod(shape) for shape in shapes], axis)
    flat = torch.cat(sent)
    wire = ops.all_to_all_single.default(
        _to_wire(flat), counts, [piece.numel() for piece in sent], axis.group.group_name
    )
    pieces = _from_wire(_wait(wire), flat).split(counts)
    ordered = [pieces[r].view(shape) for r, shape in zip(axis.group_ranks, shapes, strict=True)]
    return torch.cat(ordered, joined).contiguous()


def _signed_power(tensor: Tensor, power: float) -> Tensor:
    return tensor.abs().pow(power).copysign(tensor)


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
    # Backends differ on whether max and min keep a NaN, so a flag travels beside each value.
    flagged = dtype.is_floating_point and partial in (MAX, MIN)
    if flagged:
        terms = torch.stack([terms, terms.isnan().to(dtype) * (1 if partial is MAX else -1)], -1)
    wire, group = _to_wire(terms), axis.group.group_name
    if scatter:
        result = _wait(ops.reduce_scatter_tensor.default(wire, name, axis.size, group))
    else:
        result = _wait(ops.all_reduce.default(wire, name, group))
    return result[..., 0].masked_fill(result[..., 1] != 0, math.nan) if flagged else result


def all_reduce(local: Tensor, axis: Axis, partial: Partial) -> Tensor:
    return _reduce(local, axis, partial, scatter=False)


def reduce_scatter(local: Tensor, axis: Axis, partial: Partial, dim: int) -> Tensor:
    size = local.shape[dim]
    if dim or size % axis.size or axis.group_ranks != sorted(axis.group_ranks):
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
