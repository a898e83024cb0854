"""A unit's one reduce-scatter, HSDP's all-reduce after it, and the way into `.grad`.

Note [Unused parameters]
A rank sends a row for every trainable parameter, used or not, so that all ranks' buffers agree. But
a parameter that no rank used must keep `grad = None`, or the optimizer would decay it. That takes
no extra message: a rank without a gradient sends -0.0, and a sum is -0.0 only if all its terms are.
A rank with a gradient adds +0.0 to the first element of each row, which turns -0.0 into +0.0 and
changes nothing else. Only a rank without the gradient has to read the result.
"""

import functools
import itertools
import math

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel.core import _torch
from hyper_parallel.core.dtensor.dtensor import local_of, wrap
from hyper_parallel.core.fully_shard.gather import upload
from hyper_parallel.core.fully_shard.hsdp_param import HSDPParam
from hyper_parallel.core.fully_shard.mesh import DataParallelMesh
from hyper_parallel.core.fully_shard.pairing import Pairing
from hyper_parallel.core.fully_shard.streams import Streams


class Reducer:
    """For one set of trainable parameters."""

    def __init__(self, params: list[HSDPParam], mesh: DataParallelMesh, pairing: Pairing) -> None:
        self.params = params
        self.mesh = mesh
        self.pairing = pairing
        self.is_offloaded = any(param.offload for param in params)
        self.dtype = functools.reduce(torch.promote_types, (p.reduce_dtype for p in params))
        self.grad_dtype = functools.reduce(torch.promote_types, (p.sharded.dtype for p in params))
        *self.offsets, self.width = itertools.accumulate((p.width for p in params), initial=0)
        # A float16 sum overflows and a float16 mean of small terms underflows: meet halfway.
        self.predivisor = 2 ** (int(math.log2(mesh.size)) // 2 + (mesh.size > 1))
        if self.dtype != torch.float16:
            self.predivisor = 1
        self._zero = torch.zeros((), dtype=self.dtype, device="cpu")  # Faster than a Python number.
        # Reduce-scattered over earlier microbatches, and waiting for HSDP's all-reduce.
        self.unreplicated: Tensor | None = None

    def reduce(self, streams: Streams, divisor: float, all_reduce: bool) -> None:
        """Take the parameters' unreduced gradients, and add their mean to the shards' `.grad`."""
        axis = self.mesh.shard
        streams.free_scatter_input()
        rows, unused = self._pack()
        streams.before_scatter()
        with streams.use(streams.scatter):
            shard = rows
            if axis.size > 1:
                self.pairing.before_reduction(axis.group)
                shard = rows.new_empty(self.width)
                _torch.reduce_scatter_into(shard, rows, dist.ReduceOp.SUM, axis.group)
            if self.unreplicated is not None:
                shard = self.unreplicated.add_(shard)
        streams.after_scatter(rows)
        if all_reduce or self.mesh.replicate is None:
            self._finish(streams, shard, divisor, unused)
        else:
            self.unreplicated = shard

    def flush(self, streams: Streams, divisor: float) -> None:
        """Make the all-reduce that was put off, if a later `reduce` has not."""
        if self.unreplicated is not None:
            self._finish(streams, self.unreplicated, divisor, list(range(len(self.params))))

    def _finish(
        self, streams: Streams, shard: Tensor, divisor: float, maybe_unused: list[int]
    ) -> None:
        self.unreplicated = None
        replicate = self.mesh.replicate
        stream = streams.finishing(shard, self.mesh, self.is_offloaded)
        with streams.use(stream):
            if replicate is not None:
                self.pairing.before_reduction(replicate.group)
                dist.all_reduce(shard, group=replicate.group)
            unused = self._unused_everywhere(shard, maybe_unused)
            if shard.dtype != self.grad_dtype:
                shard = shard.to(self.grad_dtype)
            if divisor != self.predivisor:
                shard.div_(divisor / self.predivisor)
            self._deliver(shard, unused)
        self._run_hooks(streams, unused)

    def _pack(self) -> tuple[Tensor, list[int]]:
        """Every rank's row, and the indices of the parameters that have no gradient here."""
        size = self.mesh.shard.size
        taken = [param.take_gradient() for param in self.params]
        unused = [index for index, grad in enumerate(taken) if grad is None]
        flat = torch.empty(size * self.width, dtype=self.dtype, device=self.mesh.device)
        grads = [
            flat.new_zeros(()).expand(size, param.width) if grad is None else grad
            for param, grad in zip(self.params, taken, strict=True)
        ]
        if len({grad.dtype for grad in grads}) > 1:
            grads = [grad.to(self.dtype) for grad in grads]
        rows = flat.view(size, self.width)
        _torch.chunk_cat(grads, 0, size, out=rows)
        if not self.mesh.is_in_group_order:
            rows[self.mesh.shard.group_ranks] = rows.clone()
        if self.predivisor != 1:
            flat.div_(self.predivisor)
        # See Note [Unused parameters]. On a small buffer, one pass beats a call per parameter.
        if size * self.width <= 16384 * len(self.params):
            flat.add_(self._zero)
        else:
            _torch.foreach_add_([rows[:, at] for at in self.offsets], 0.0)
        for index in unused:
            rows.narrow(1, self.offsets[index], self.params[index].width).fill_(-0.0)
        return flat, unused

    def _unused_everywhere(self, shard: Tensor, candidates: list[int]) -> set[int]:
        if not candidates:
            return set()
        firsts = shard[self.offsets].real.tolist()
        return {i for i in candidates if firsts[i] == 0 and math.copysign(1, firsts[i]) < 0}

    def _deliver(self, shard: Tensor, unused: set[int]) -> None:
        totals, terms = [], []
        for index, (param, offset) in enumerate(zip(self.params, self.offsets, strict=True)):
            if index in unused:
                continue
            shape, sharded = param.layout.local_shape, param.sharded
            grad = shard.as_strided(shape, param.shard_stride, offset)
            if param.dim:
                grad.copy_(param.from_rows(shard[offset:], shape).clone())
            if param.dtype != self.grad_dtype:
                grad = (grad if sharded.is_complex() else grad.real).to(sharded.dtype)
            earlier = sharded.grad
            if param.offload:
                host = param.new_shard(grad.dtype) if earlier is None else local_of(earlier)
                if earlier is not None:
                    grad += upload(host, grad.device)
                grad = host.copy_(grad, non_blocking=True)
            elif earlier is not None:
                totals.append(local_of(earlier))
                terms.append(grad)
            if earlier is None:
                sharded.grad = wrap(grad, param.layout)
        if totals:
            _torch.foreach_add_(totals, terms)

    def _run_hooks(self, streams: Streams, unused: set[int]) -> None:
        """Those of `register_post_accumulate_grad_hook`, as an optimizer in backward uses."""
        with _torch.no_torch_function():
            hooks = [_torch.post_accumulate_hooks(param.sharded) for param in self.params]
        if any(hooks):
            streams.wait_for_gradients()
            for index, param in enumerate(self.params):
                for hook in list((hooks[index] or {}).values()) if index not in unused else ():
                    hook(param.sharded)
