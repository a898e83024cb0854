"""Gradient clipping by the norm that one process would compute.

Gradients that are sharded over the same axes form a class, with one running norm. Each mesh axis
takes one all-reduce, in which every rank fills its own row of a table of those norms and leaves
the other rows zero. A sum then shows every rank all rows, whatever the norm's type and NaNs
included, and Partial gradients can be summed in the same call.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyper_parallel.core import _torch
from hyper_parallel.core.dtensor.dtensor import DTensor, local_of
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.placements import AVG, SUM, Shard, without_partial
from hyper_parallel.core.dtensor.plan import after_write
from hyper_parallel.core.utils.gathered import gradient_holder

Ranks = tuple[int, ...]


class _Class(NamedTuple):
    sharded_over: frozenset[Ranks]
    tensor_index: int  # The 0-norm counts tensors, so there each is a class of its own.


class _Term(NamedTuple):
    """A Partial gradient, and the axes over which it is still to be summed."""

    values: Tensor
    axes: set[Ranks]
    owner: _Class


@torch.no_grad()
def clip_grad_norm_(
    parameters: nn.Module | Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    pp_group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Scale the gradients to a global norm of at most `max_norm`; return the norm before.

    Plain parameters count as replicated. With `pp_group`, its ranks hold different stages, and a
    parameter whose `is_tied_copy` is true is clipped but counted by another stage.
    """
    max_norm, order = float(max_norm), float(norm_type)
    if not max_norm >= 0 or math.isnan(order):
        raise ValueError(f"max_norm must be 0 or more and norm_type a number: {max_norm}, {order}")
    if isinstance(parameters, nn.Module):
        parameters = parameters.parameters()
    elif isinstance(parameters, Tensor):
        parameters = [parameters]
    params = list({id(param): param for param in map(gradient_holder, parameters)}.values())
    counted = [p for p in params if pp_group is None or not getattr(p, "is_tied_copy", False)]
    device = local_of(params[0]).device if params else _torch.group_device(pp_group)
    total = _StageNorm(counted, order, foreach is not False, device).reduce()
    if pp_group is not None and pp_group.size() > 1:
        total = _join_stages(total, order, pp_group)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"the gradients' total norm of order {order} is non-finite, so they cannot be "
            "clipped; pass error_if_nonfinite=False to scale them anyway"
        )
    if max_norm != math.inf:
        scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
        grads = [grad for param in params if (grad := param.grad) is not None]
        for batch in _batches(list(map(local_of, grads)), foreach is not False):
            _torch.foreach_mul_(batch, scale.to(batch[0].device))
        after_write(grads)
    return total


class _StageNorm:
    """The norm of one pipeline stage's gradients."""

    def __init__(
        self, params: list[Tensor], order: float, foreach: bool, device: torch.device
    ) -> None:
        self.order = order
        self.foreach = foreach
        self.groups: dict[Ranks, dist.ProcessGroup] = {}
        self.terms: list[_Term] = []
        self.shards: dict[_Class, list[Tensor]] = {}
        self.device = device
        is_double = any(param.dtype in (torch.float64, torch.complex128) for param in params)
        self.dtype = torch.float64 if is_double else torch.float32
        self._described: dict[tuple, tuple[frozenset[Ranks], set[Ranks], int]] = {}
        for index, param in enumerate(params):
            self._add(param, index if order == 0 else 0)

    def _add(self, param: Tensor, index: int) -> None:
        # A parameter counts even with no gradient here, so that all ranks make the same calls.
        grad = param.grad
        placed = param if grad is None else grad
        sharded: frozenset[Ranks] = frozenset()
        summed: set[Ranks] = set()
        if isinstance(placed, DTensor):
            layout = placed._layout
            if any(p.is_partial() and p not in (SUM, AVG) for p in layout.placements):
                param.grad = placed.redistribute(placements=without_partial(layout.placements))
                return self._add(param, index)
            sharded, summed, divisor = self._describe(layout)
        owner = _Class(sharded, index)
        shards = self.shards.setdefault(owner, [])
        if grad is not None and summed:
            values = local_of(grad).flatten().to(self.device, self.dtype) / divisor
            self.terms.append(_Term(values, set(summed), owner))
        elif grad is not None:
            local = local_of(grad)
            shards.append(local.coalesce().values() if local.is_sparse else local)
        return None

    def _describe(self, layout: Layout) -> tuple[frozenset[Ranks], set[Ranks], int]:
        """The axes that shard a gradient, those that sum it, and what divides that sum."""
        key = layout.grid, layout.placements
        if key not in self._described:
            sharded, summed, divisor = set(), set(), 1
            for axis, placement in zip(layout.grid.axes, layout.placements, strict=False):
                if axis.size == 1:
                    continue
                ranks = tuple(dist.get_process_group_ranks(axis.group))
                self.groups.setdefault(ranks, axis.group)
                self.device = torch.device(layout.mesh.device_type)
                if isinstance(placement, Shard):
                    sharded.add(ranks)
                elif placement.is_partial():
                    summed.add(ranks)
                    divisor *= axis.size if placement is AVG else 1
            self._described[key] = frozenset(sharded), summed, divisor
        return self._described[key]

    def reduce(self) -> Tensor:
        classes = list(self.shards)
        if not classes:
            return self._norm([])
        norms = torch.stack([self._norm(self.shards[owner]) for owner in classes])
        # A term has no norm until it is summed, so the axes that shard one come last.
        late = {ranks for term in self.terms for ranks in term.owner.sharded_over}
        pending = sorted(self.groups, key=late.__contains__)
        unjoined = {ranks: {c for c in classes if ranks in c.sharded_over} for ranks in pending}
        for ranks in pending:
            waiting = {term.owner for term in self.terms if term.axes}
            joined = unjoined[ranks] - waiting
            unjoined[ranks] -= joined
            if unjoined[ranks]:  # Two gradients are each summed where the other is sharded.
                pending.append(ranks)
            norms = self._reduce_axis(ranks, norms, classes, joined)
        return torch.linalg.vector_norm(norms, self.order)

    def _reduce_axis(
        self, ranks: Ranks, norms: Tensor, classes: list[_Class], joined: set[_Class]
    ) -> Tensor:
        group = self.groups[ranks]
        terms = [term for term in self.terms if ranks in term.axes]
        rows, sums = _share(norms, group, [term.values for term in terms])
        across = torch.linalg.vector_norm(rows, self.order, dim=0)
        if len(joined) < len(classes):
            # The other classes keep their own norm, unless some rank's is NaN or has overflowed.
            worst = rows.amax(0)
            own = worst.where(worst.isnan() if self.order < 0 else ~worst.isfinite(), norms)
            is_joined = torch.tensor([owner in joined for owner in classes], device=self.device)
            across = across.where(is_joined, own)
        norms = across
        for term, values in zip(terms, sums, strict=True):
            term.values.copy_(values)
            term.axes.remove(ranks)
            if not term.axes:
                index = classes.index(term.owner)
                norms[index] = self._norm([norms[index], values])
        return norms

    def _norm(self, tensors: list[Tensor]) -> Tensor:
        norms = []
        for batch in _batches([tensor for tensor in tensors if tensor.numel()], self.foreach):
            dtype = None if batch[0].is_complex() else self.dtype
            stacked = torch.stack(_torch.foreach_norm(batch, self.order, dtype))
            norms.append(stacked.to(self.device, self.dtype))
        if not norms:  # What leaves another norm unchanged when joined with it.
            neutral = math.inf if self.order < 0 else 0.0
            return torch.full((), neutral, dtype=self.dtype, device=self.device)
        return torch.linalg.vector_norm(torch.cat(norms), self.order)


def _join_stages(norm: Tensor, order: float, group: dist.ProcessGroup) -> Tensor:
    # Stages may differ in dtype, and HCCL cannot sum float64: send its bits as integers.
    device = _torch.group_device(group) if norm.is_cpu else norm.device
    rows, _ = _share(norm.to(device, torch.float64).view(1).view(torch.int32), group, [])
    total = torch.linalg.vector_norm(rows.view(torch.float64), order or 1)
    return total.to(norm.device, norm.dtype)


def _share(
    row: Tensor, group: dist.ProcessGroup, terms: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Every rank's `row`, stacked, and the sums of `terms`, in one all-reduce."""
    table = row.new_zeros(group.size(), len(row))
    table[group.rank()] = row
    buffer = torch.cat([table.view(-1), *(term.to(row.device) for term in terms)])
    dist.all_reduce(buffer, group=group)
    rows, *sums = buffer.split_with_sizes([table.numel(), *map(len, terms)])
    return rows.view_as(table), sums


def _batches(tensors: list[Tensor], foreach: bool) -> list[list[Tensor]]:
    if not foreach:
        return [[tensor] for tensor in tensors]
    batches = defaultdict(list)
    for tensor in tensors:
        batches[tensor.device, tensor.dtype].append(tensor)
    return list(batches.values())
