"""One communication call as plain data, and how each `c10d::` operator's arguments become one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel.testing import _torch
from hyper_parallel.testing.source import UNKNOWN_SITE, Site

# The tensors that one operation reads and those that it writes. A coalesced call has several.
Part = tuple[Sequence[Tensor], Sequence[Tensor]]

_REDUCE_OPS = {int(op): name for name, op in dist.ReduceOp.RedOpType.__members__.items()}  # type: ignore[call-overload]


@dataclass(slots=True)
class Call:
    """`root` and `peer` count within the group; a receive from any source has no peer."""

    kind: str
    group: dist.ProcessGroup
    parts: list[Part]
    blocking: bool
    # Boxed, since reading it is slow: see `reduce_op_name`. The fake backend puts the name here.
    reduce_op: Any = None
    root: int | None = None
    peer: int | None = None
    tag: int = 0
    # Whether the side that has a piece for each rank is one tensor, and not a list.
    flat: bool = False
    # Rows of the output and of the input, in `all_to_all_single`.
    splits: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    operator: Any = None
    site: Site = UNKNOWN_SITE
    # An observer may set this, to learn when the caller has the result.
    on_done: Callable[[], None] | None = None

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for inputs, _ in self.parts for tensor in inputs]

    @property
    def outputs(self) -> list[Tensor]:
        return [tensor for _, outputs in self.parts for tensor in outputs]

    @property
    def ranks(self) -> tuple[int, ...]:
        """The group's global ranks."""
        return tuple(dist.get_process_group_ranks(self.group))

    @property
    def nbytes(self) -> int:
        """This rank's whole input, or its buffer in a `broadcast` or `recv`."""
        tensors = self.inputs or (self.outputs if self.kind in ("broadcast", "recv") else ())
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    @property
    def dtype(self) -> torch.dtype | None:
        return next((tensor.dtype for tensor in self.inputs or self.outputs), None)


_group = dist.ProcessGroup.unbox


def reduce_op_name(op: Any) -> str:
    """The name of a `ReduceOp`, boxed or not."""
    kind = op.op
    return _REDUCE_OPS[kind.value if type(op) is dist.ReduceOp else kind()]


def _all_reduce_coalesced(
    tensors: Any, group: Any, op: Any, async_op: bool = True, *_: Any
) -> Call:
    parts: list[Part] = [(both, both) for both in zip(tensors)]
    return Call("all_reduce", _group(group), parts, not async_op, op)


def _all_reduce(
    tensors: Any, group: Any, op: Any, _indices: Any = None, async_op: bool = True, *_: Any
) -> Call:
    return Call("all_reduce", _group(group), [(tensors, tensors)], not async_op, op)


def _reduce(
    tensors: Any, group: Any, op: Any, root: int, _index: int, async_op: bool = True, *_: Any
) -> Call:
    group = _group(group)
    parts: list[Part] = [(tensors, tensors if group.rank() == root else ())]
    return Call("reduce", group, parts, not async_op, op, root)


def _broadcast(
    tensors: Any, group: Any, root: int, _index: int, async_op: bool = True, *_: Any
) -> Call:
    group = _group(group)
    part = (tensors, ()) if group.rank() == root else ((), tensors)
    return Call("broadcast", group, [part], not async_op, root=root)


def _all_gather(outputs: Any, inputs: Any, group: Any, async_op: bool = True, *_: Any) -> Call:
    parts: list[Part] = [((own,), gathered) for own, gathered in zip(inputs, outputs, strict=True)]
    return Call("all_gather", _group(group), parts, not async_op)


def _all_gather_by_rank(outputs: Any, *rest: Any) -> Call:
    return _all_gather(list(zip(*outputs, strict=True)), *rest)


def _all_gather_flat(outputs: Any, inputs: Any, group: Any, async_op: bool = True, *_: Any) -> Call:
    return Call("all_gather", _group(group), _pairs(inputs, outputs), not async_op, flat=True)


def _reduce_scatter(
    outputs: Any, inputs: Any, group: Any, op: Any, async_op: bool = True, *_: Any
) -> Call:
    parts: list[Part] = [(pieces, (own,)) for pieces, own in zip(inputs, outputs, strict=True)]
    return Call("reduce_scatter", _group(group), parts, not async_op, op)


def _reduce_scatter_flat(
    outputs: Any, inputs: Any, group: Any, op: Any, async_op: bool = True, *_: Any
) -> Call:
    parts = _pairs(inputs, outputs)
    return Call("reduce_scatter", _group(group), parts, not async_op, op, flat=True)


def _pairs(inputs: Any, outputs: Any) -> list[Part]:
    if isinstance(inputs, Tensor):
        return [((inputs,), (outputs,))]
    return [((one,), (other,)) for one, other in zip(inputs, outputs, strict=True)]


def _gather(
    outputs: Any, inputs: Any, group: Any, root: int, async_op: bool = True, *_: Any
) -> Call:
    part = (inputs, outputs[0] if outputs else ())
    return Call("gather", _group(group), [part], not async_op, root=root)


def _scatter(
    outputs: Any, inputs: Any, group: Any, root: int, async_op: bool = True, *_: Any
) -> Call:
    part = (inputs[0] if inputs else (), outputs)
    return Call("scatter", _group(group), [part], not async_op, root=root)


def _all_to_all(outputs: Any, inputs: Any, group: Any, async_op: bool = True, *_: Any) -> Call:
    return Call("all_to_all", _group(group), [(inputs, outputs)], not async_op)


def _all_to_all_flat(
    output: Any, input: Any, group: Any, takes: Any, gives: Any, async_op: bool = True, *_: Any
) -> Call:
    parts = _pairs(input, output)
    return Call(
        "all_to_all",
        _group(group),
        parts,
        not async_op,
        flat=True,
        splits=(tuple(takes), tuple(gives)),
    )


def _send(tensors: Any, group: Any, peer: int, tag: int) -> Call:
    blocking = _torch.inside_blocking_p2p()
    return Call("send", _group(group), [(tensors, ())], blocking, peer=peer, tag=tag)


def _recv(tensors: Any, group: Any, peer: int, tag: int) -> Call:
    blocking = _torch.inside_blocking_p2p()
    return Call("recv", _group(group), [((), tensors)], blocking, peer=peer, tag=tag)


def _recv_any_source(tensors: Any, group: Any, tag: int) -> Call:
    return Call("recv", _group(group), [((), tensors)], False, tag=tag)


def _barrier(_tensor: Any, group: Any, _devices: Any, async_op: bool = True, *_: Any) -> Call:
    return Call("barrier", _group(group), [((), ())], not async_op)


def _monitored_barrier(_tensor: Any, group: Any, *_: Any) -> Call:
    return Call("barrier", _group(group), [((), ())], True)


DESCRIBERS: dict[str, Callable[..., Call]] = {
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce_coalesced,
    "reduce_": _reduce,
    "broadcast_": _broadcast,
    "allgather_": _all_gather,
    "allgather_coalesced_": _all_gather_by_rank,
    "_allgather_base_": _all_gather_flat,
    "allgather_into_tensor_coalesced_": _all_gather_flat,
    "reduce_scatter_": _reduce_scatter,
    "_reduce_scatter_base_": _reduce_scatter_flat,
    "reduce_scatter_tensor_coalesced_": _reduce_scatter_flat,
    "gather_": _gather,
    "scatter_": _scatter,
    "alltoall_": _all_to_all,
    "alltoall_base_": _all_to_all_flat,
    "send": _send,
    "recv_": _recv,
    "recv_any_source_": _recv_any_source,
    "barrier": _barrier,
    "monitored_barrier_": _monitored_barrier,
}
