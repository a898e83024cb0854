"""Check one call by itself, and turn each of its parts into a request for the hub."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hyper_parallel.testing.calls import Call, Part
from hyper_parallel.testing.fake.rank.buffers import dense_order
from hyper_parallel.testing.fake.request import P2P, Request, Shape
from hyper_parallel.testing.fake.rules import Rules

_LAYOUTS = ("contiguous", "channels_last", "dense", "strided")
_MONITORED_BARRIER = torch.ops.c10d.monitored_barrier_
_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


class BadCall(RuntimeError, ValueError):
    """Arguments that every backend refuses: gloo with one of these errors, NCCL with the other."""


def make_request(call: Call, part: Part, ranks: Sequence[int], rules: Rules) -> Request:
    inputs, outputs = part
    kind, site = call.kind, tuple(call.site)
    if kind == "barrier":
        return Request(kind, site=site)  # type: ignore[arg-type]
    own = outputs[0] if kind in ("reduce_scatter", "scatter") or not inputs else inputs[0]
    dtype = own.dtype
    for tensor in (*inputs, *outputs):
        if tensor.dtype is not dtype:
            raise BadCall(f"{kind} got tensors of two dtypes, {dtype} and {tensor.dtype}")
        if not tensor.is_sparse and not tensor.untyped_storage().nbytes() and tensor.numel():
            raise BadCall(f"{kind} got a tensor whose storage has been freed")
    shapes: tuple[Shape, ...] = (tuple(own.shape),)
    gives: Sequence[int] = ()
    takes: Sequence[int] = ()
    if kind == "all_to_all":
        shapes = ()
        takes = _exchanged("output", outputs, call.splits[0], call.flat, len(ranks))
        gives = _exchanged("input", inputs, call.splits[1], call.flat, len(ranks))
    elif kind in ("all_gather", "gather") and (outputs or call.root is None):
        shapes = _shares(call, "output", own, outputs, len(ranks))
    elif kind in ("reduce_scatter", "scatter") and (inputs or call.root is None):
        shapes = _shares(call, "input", own, inputs, len(ranks))
        gives = [math.prod(shape) for shape in shapes] * (len(ranks) // len(shapes))
    if call.reduce_op not in (None, "SUM"):
        _check_reduction(call.reduce_op, dtype)
    # A backend with streams sends a dense tensor's memory as it lies.
    as_it_lies = rules.streams and not own.is_sparse and not own.is_contiguous()
    return Request(
        kind,
        _DTYPE_NAMES[dtype],
        shapes,
        call.reduce_op,
        None if call.root is None else _global_rank("root", call.root, ranks),
        None if call.peer is None else _global_rank("peer", call.peer, ranks),
        call.tag,
        dense_order(own) if as_it_lies else None,
        gives,
        takes,
        dtype.itemsize,
        site,  # type: ignore[arg-type]
    )


def _global_rank(role: str, rank: int, ranks: Sequence[int]) -> int:
    if not 0 <= rank < len(ranks):
        raise BadCall(f"invalid {role} rank {rank}: the group has {len(ranks)} ranks")
    return ranks[rank]


def _shares(
    call: Call, side: str, own: Tensor, everyones: Sequence[Tensor], size: int
) -> tuple[Shape, ...]:
    """The shape of every rank's share, given once if they are alike."""
    if call.flat:
        if everyones[0].numel() != size * own.numel():
            raise BadCall(
                f"{call.kind}: the {side} must have {size} x {own.numel()} elements, one share "
                f"for each rank, but has the shape {list(everyones[0].shape)}"
            )
        return (tuple(own.shape),)
    _check_length(call.kind, side, everyones, size)
    shapes = tuple(tuple(tensor.shape) for tensor in everyones)
    must_fit = everyones if call.root is not None else [everyones[call.group.rank()]]
    for tensor in must_fit:
        if tensor.numel() != own.numel():
            raise BadCall(
                f"{call.kind}: this rank's tensor has the shape {list(own.shape)}, but its place "
                f"in the {side} list has {list(tensor.shape)}"
            )
    if call.root is not None or len(set(shapes)) == 1:
        return (tuple(own.shape),)
    return shapes


def _exchanged(
    side: str, tensors: Sequence[Tensor], splits: Sequence[int], flat: bool, size: int
) -> list[int]:
    """The elements for, or from, each rank in an all-to-all."""
    if not flat:
        _check_length("all_to_all", side, tensors, size)
        return [tensor.numel() for tensor in tensors]
    rows, *row_shape = tensors[0].shape or (1,)
    if not splits and rows % size:
        raise BadCall(f"all_to_all: the {side}'s {rows} rows do not divide among {size} ranks")
    splits = splits or [rows // size] * size
    if len(splits) != size or sum(splits) != rows or min(splits) < 0:
        raise BadCall(
            f"all_to_all: the {side} split sizes {list(splits)} must be {size} counts that add up "
            f"to its {rows} rows"
        )
    row = math.prod(row_shape)
    return [count * row for count in splits]


def _check_length(kind: str, side: str, tensors: Sequence[Tensor], size: int) -> None:
    if len(tensors) != size:
        raise BadCall(f"{kind}: the {side} list has {len(tensors)} tensors for {size} ranks")


def _check_reduction(reduce_op: str | None, dtype: torch.dtype) -> None:
    if reduce_op in ("BAND", "BOR", "BXOR"):
        fits = not (dtype.is_floating_point or dtype.is_complex)
    elif reduce_op == "PREMUL_SUM":
        fits = dtype.is_floating_point
    else:
        fits = reduce_op != "AVG" or dtype is not torch.bool
    if not fits:
        raise BadCall(f"cannot use ReduceOp.{reduce_op} on {dtype}")


def lacking(call: Call, part: Part, request: Request, rules: Rules) -> str | None:
    """What the target lacks for this call, in words that follow its name."""
    if call.kind == "barrier":
        lacks = call.operator is _MONITORED_BARRIER and not rules.monitored_barrier
        return "has no monitored_barrier; make a gloo group for it" if lacks else None
    if call.kind == "recv" and call.peer is None and not rules.any_source:
        return "cannot receive from any source; name the sender"
    if call.reduce_op in rules.lacks_reductions:
        return f"has no {call.reduce_op} reduction"
    if call.reduce_op and request.dtype in rules.cannot_reduce:
        return f"cannot reduce {request.dtype}"
    inputs, outputs = part
    # torch hands a complex tensor over as a real view of it.
    base = (inputs or outputs)[0]._base
    dtype = _DTYPE_NAMES[base.dtype] if base is not None and base.is_complex() else request.dtype
    if dtype in rules.lacks_dtypes:
        return f"cannot move {dtype}"
    # These two lists go through a flat copy, which takes any layout.
    if not call.flat and call.kind == "all_gather":
        outputs = ()
    elif not call.flat and call.kind == "reduce_scatter":
        inputs = ()
    loosest = rules.p2p_layout if call.kind in P2P else rules.collective_layout
    for tensor in (*inputs, *outputs):
        if tensor.is_sparse:
            if not rules.sparse:
                return "refuses sparse tensors"
        elif not tensor.is_contiguous() and _layout(tensor) > _LAYOUTS.index(loosest):
            return (
                f"refuses a non-contiguous tensor (shape {list(tensor.shape)}, strides "
                f"{list(tensor.stride())}); call .contiguous() first"
            )
    return None


def _layout(tensor: Tensor) -> int:
    """How loose the layout of a non-contiguous tensor is."""
    formats = (torch.channels_last, torch.channels_last_3d)
    if any(tensor.is_contiguous(memory_format=format) for format in formats):
        return _LAYOUTS.index("channels_last")
    return _LAYOUTS.index("strided" if dense_order(tensor) is None else "dense")
