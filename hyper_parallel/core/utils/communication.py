"""Differentiable collectives on plain tensors.

Each backward is the adjoint of its forward, with the loss taken as the sum of the ranks' losses.
The adjoints are themselves collectives of this module, so they can be differentiated again.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel.core import _torch
from hyper_parallel.core.device import get_device_handle as get_device_handle
from hyper_parallel.core.utils.groups import EXISTING_COMM_GROUPS as EXISTING_COMM_GROUPS
from hyper_parallel.core.utils.groups import get_group_local_rank as get_group_local_rank

Group = dist.ProcessGroup | None
Splits = Sequence[int] | Tensor
Collective = Callable[[Tensor], Tensor]

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.AVG,
    "mean": dist.ReduceOp.AVG,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
    "prod": dist.ReduceOp.PRODUCT,
}


def differentiable_all_gather_concat(
    data: Tensor,
    group: Group,
    concat_size: int,
    concat_dim: int,
    rank_list: Sequence[int] | None = None,
) -> Tensor:
    """The ranks' equal shards, joined on `concat_dim` in the order of `rank_list` (global)."""
    size = _group_size(group, "concat_size", concat_size)
    dim = _check_dim("concat_dim", concat_dim, data)
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    order = ranks if rank_list is None else list(rank_list)
    if sorted(order) != sorted(ranks):
        raise ValueError(f"rank_list {order} must hold each of the group's ranks {ranks} once")
    shards = _stack_ranks(data, group)
    if order != ranks:
        position = {rank: index for index, rank in enumerate(ranks)}
        shards = shards[[position[rank] for rank in order]]
    shape = list(data.shape)
    shape[dim] *= size
    return shards.movedim(0, dim).reshape(shape)


def differentiable_variable_all_gather(
    input_tensor: Tensor, output_splits: Splits, group: Group
) -> Tensor:
    """The ranks' rows, joined on dim 0. `output_splits` holds every rank's row count."""
    splits = _check_splits("output_splits", output_splits, group)
    rows = splits[dist.get_rank(group)]
    _check_rows(input_tensor, rows, f"output_splits {splits} gives this rank")
    if rows < max(splits):
        padding = input_tensor.new_zeros(max(splits) - rows, *input_tensor.shape[1:])
        input_tensor = torch.cat([input_tensor, padding])
    padded = _stack_ranks(input_tensor, group)
    if min(splits) == max(splits):
        return padded.flatten(0, 1)
    return torch.cat([shard[:count] for shard, count in zip(padded, splits, strict=True)])


def differentiable_all_reduce(data: Tensor, op: Any, group: Group) -> Tensor:
    """The reduction of `data` over the group, as a new tensor."""
    op = _check_op(op)
    _group_size(group)
    return _reduce(data, op, group, _all_reduce, _all_reduce)


def differentiable_reduce_scatter(
    data: Tensor, dev_num: int, axis: int, op: Any, group: Group
) -> Tensor:
    """This rank's chunk of `axis`, of the reduction of `data` over the group."""
    op = _check_op(op)
    size = _group_size(group, "dev_num", dev_num)
    dim = _check_dim("axis", axis, data)
    _check_divisible(data, dim, size)
    chunks = data.unflatten(dim, (size, data.shape[dim] // size)).movedim(dim, 0)
    return _reduce(chunks, op, group, _reduce_scatter, _all_gather)


def differentiable_all_to_all(
    input_data: Tensor, output_shape: Sequence[int], group: Group
) -> Tensor:
    """Send chunk `i` of dim 0 to rank `i`; the chunks received, viewed as `output_shape`."""
    size = _group_size(group)
    _check_divisible(input_data, _check_dim("dim", 0, input_data), size)
    if math.prod(output_shape) != input_data.numel():
        raise ValueError(
            f"output_shape {tuple(output_shape)} must have as many elements as the input, "
            f"whose shape is {tuple(input_data.shape)}"
        )
    splits = [len(input_data) // size] * size
    received = _exchange_rows(_all_to_all, input_data, splits, splits, group)
    return received.view(tuple(output_shape))


def differentiable_all_to_all_single(
    input_tensor: Tensor, input_splits: Splits, output_splits: Splits, group: Group
) -> Tensor:
    """Send `input_splits[i]` rows to rank `i`, and receive `output_splits[i]` rows from it."""
    return _exchange_rows(_all_to_all, input_tensor, input_splits, output_splits, group)


def differentiable_all_to_all_single_async(
    input_tensor: Tensor, input_splits: Splits, output_splits: Splits, group: Group
) -> Tensor:
    """The same, returning at once. `wait_async_tensor`, or the result's first use, waits."""
    return _exchange_rows(_torch.start_all_to_all, input_tensor, input_splits, output_splits, group)


def wait_async_tensor(tensor: Tensor) -> Tensor:
    """`tensor` as a plain tensor whose values have arrived."""
    if not isinstance(tensor, _torch.AsyncCollectiveTensor):
        return tensor
    return _Linear.apply(tensor, lambda pending: pending.trigger_wait().detach(), torch.clone)


def exchange_splits_via_all_to_all(input_tensor: Tensor, group: Group) -> Tensor:
    """Given the counts that this rank will send, rank by rank, those that it will receive."""
    counts = input_tensor.detach().flatten()
    return differentiable_all_to_all(counts, counts.shape, group)


def gather_counts_via_all_gather(input_tensor: Tensor, group: Group, world_size: int) -> Tensor:
    """Every rank's `n` counts, with shape `[world_size, n]`."""
    _group_size(group, "world_size", world_size)
    return _all_gather(input_tensor.detach().flatten(), group)


def p2p_exchange(tensor: Tensor, peer_rank: int, group: Group = None) -> Tensor:
    """The tensor of the peer, which names this rank in turn. `peer_rank` counts within `group`."""
    size = _group_size(group)
    if not 0 <= peer_rank < size:
        raise ValueError(f"peer_rank must count within the group of {size}, got {peer_rank}")
    if peer_rank == dist.get_rank(group):
        return tensor.clone()
    swap = partial(_swap, peer=peer_rank, group=group)
    return _Linear.apply(tensor, swap, swap)


class _Linear(torch.autograd.Function):
    """A linear collective, given with its adjoint."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, run: Collective, adjoint: Collective) -> Tensor:
        ctx.reverse = adjoint, run
        return run(data)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Linear.apply(grad, *ctx.reverse), None, None


class _Nonlinear(torch.autograd.Function):
    """A maximum, minimum or product over ranks: the adjoint of the sum, times a local slope."""

    @staticmethod
    def forward(
        ctx: Any, data: Tensor, run: Collective, adjoint: Collective, op: Any, group: Group
    ) -> Tensor:
        ctx.save_for_backward(data)
        ctx.reverse = adjoint, op, group
        return run(data)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (data,) = ctx.saved_tensors
        adjoint, op, group = ctx.reverse
        if op == dist.ReduceOp.PRODUCT:
            # The product of the other ranks' values, without dividing by a zero.
            is_zero = data == 0
            nonzero = data.masked_fill(is_zero, 1)
            zeros_elsewhere = _all_reduce(is_zero.int(), group) - is_zero.int()
            slope = (_all_reduce(nonzero, group, op) / nonzero).masked_fill(zeros_elsewhere > 0, 0)
        else:
            # Ranks that tie share the gradient equally, as in `torch.amax`.
            wins = data == _all_reduce(data, group, op)
            slope = wins.to(data.dtype) / _all_reduce(wins.int(), group)
        return adjoint(grad) * slope, None, None, None, None


def _reduce(
    data: Tensor, op: Any, group: Group, run: Callable[..., Tensor], adjoint: Callable[..., Tensor]
) -> Tensor:
    run, adjoint = partial(run, group=group), partial(adjoint, group=group)
    if op == dist.ReduceOp.SUM:
        return _Linear.apply(data, run, adjoint)
    if op != dist.ReduceOp.AVG:
        return _Nonlinear.apply(data, partial(run, op=op), adjoint, op, group)
    # Not every backend has AVG. A float16 sum can overflow where the mean does not.
    if data.dtype == torch.float16:
        return _Linear.apply(data / dist.get_world_size(group), run, adjoint)
    return _Linear.apply(data, run, adjoint) / dist.get_world_size(group)


def _stack_ranks(data: Tensor, group: Group) -> Tensor:
    gather, adjoint = partial(_all_gather, group=group), partial(_reduce_scatter, group=group)
    return _Linear.apply(data, gather, adjoint)


def _exchange_rows(
    run: Callable[..., Tensor],
    data: Tensor,
    input_splits: Splits,
    output_splits: Splits,
    group: Group,
) -> Tensor:
    sent = _check_splits("input_splits", input_splits, group)
    received = _check_splits("output_splits", output_splits, group)
    _check_rows(data, sum(sent), f"input_splits {sent} add up to")
    return _Linear.apply(
        data,
        partial(run, sent=sent, received=received, group=group),
        partial(_all_to_all, sent=received, received=sent, group=group),
    )


def _all_reduce(data: Tensor, group: Group, op: Any = dist.ReduceOp.SUM) -> Tensor:
    result = data.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, op, group)
    return result


def _all_gather(data: Tensor, group: Group) -> Tensor:
    result = data.new_empty(dist.get_world_size(group), *data.shape)
    _torch.all_gather_into(result.view(-1), data.contiguous().view(-1), group=group)
    return result


def _reduce_scatter(chunks: Tensor, group: Group, op: Any = dist.ReduceOp.SUM) -> Tensor:
    result = chunks.new_empty(chunks.shape[1:])
    _torch.reduce_scatter_into(result.view(-1), chunks.contiguous().view(-1), op, group=group)
    return result


def _all_to_all(data: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    result = data.new_empty(sum(received), *data.shape[1:])
    dist.all_to_all_single(result, data.contiguous(), received, sent, group)
    return result


def _swap(data: Tensor, peer: int, group: Group) -> Tensor:
    result = data.new_empty(data.shape)
    # One batch, because on NCCL two ranks that both send first wait for each other.
    batch = [
        dist.P2POp(dist.isend, data.contiguous(), group=group, group_peer=peer),
        dist.P2POp(dist.irecv, result, group=group, group_peer=peer),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return result


def _group_size(group: Group, name: str = "", claimed: int | None = None) -> int:
    size = dist.get_world_size(group)
    if size < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
    if name and claimed != size:
        raise ValueError(f"{name} must be the group's size, {size}, got {claimed}")
    return size


def _check_op(op: Any) -> Any:
    is_reduce_op = isinstance(op, dist.ReduceOp | dist.ReduceOp.RedOpType)
    for name, known in _OPS.items():
        if (is_reduce_op and op == known) or (isinstance(op, str) and op == name):
            return known
    raise ValueError(f"op must be one of {', '.join(_OPS)}, or its ReduceOp, got {op!r}")


def _check_dim(name: str, dim: int, data: Tensor) -> int:
    if not -data.ndim <= dim < data.ndim:
        raise ValueError(f"{name} {dim} is out of range for shape {tuple(data.shape)}")
    return dim % data.ndim


def _check_divisible(data: Tensor, dim: int, size: int) -> None:
    if data.shape[dim] % size:
        raise ValueError(
            f"dim {dim} of shape {tuple(data.shape)} must be divisible by the group's size, {size}"
        )


def _check_splits(name: str, splits: Splits, group: Group) -> list[int]:
    counts = splits.tolist() if isinstance(splits, Tensor) else [int(count) for count in splits]
    size = _group_size(group)
    if len(counts) != size or min(counts) < 0:
        raise ValueError(f"{name} must hold {size} counts of 0 or more, one a rank, got {counts}")
    return counts


def _check_rows(data: Tensor, rows: int, source: str) -> None:
    if data.shape[:1] != (rows,):
        raise ValueError(f"{source} {rows} rows, but the input has shape {tuple(data.shape)}")
