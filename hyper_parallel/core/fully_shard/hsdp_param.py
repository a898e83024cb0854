"""One parameter in its two forms: the shard that the optimizer holds, and the gathered copy.

Note [One gathered parameter for ever]
Autograd saves the gathered parameter in forward and reads it in backward, and in between its memory
should be free. So the tensor is made once, and only its storage is resized, to nothing and back.
It is refilled through an alias with a version counter of its own, which autograd does not watch.

Note [Rows]
On the wire, each rank's shard is one flat row of `width` elements: the sharded dim comes first, and
zeros pad the shorter shards. A scalar is replicated: each rank's row is its one element.
"""

import math
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hyper_parallel.core import _torch
from hyper_parallel.core.device import pinned_empty
from hyper_parallel.core.dtensor.dtensor import DTensor, local_of, wrap
from hyper_parallel.core.dtensor.layout import chunk_span, dense_stride
from hyper_parallel.core.dtensor.placements import REPLICATE, InnerShard, Shard
from hyper_parallel.core.dtensor.route import move
from hyper_parallel.core.fully_shard.mesh import DataParallelMesh
from hyper_parallel.core.fully_shard.policies import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
)
from hyper_parallel.core.utils.gathered import OWNERS

# An attribute of every parameter that a unit has taken or made, holding its name there: how ties
# are noticed. A weak dictionary would not do, as `Module.to` refuses a weakly referenced DTensor.
SHARDED_AS = "_sharded_as"
# The original and the gathered parameter have this one too. No optimizer should hold them.
IS_NOT_THE_SHARD = "_is_not_the_shard"


class Site(NamedTuple):
    """Where a parameter is registered. A tied one has several."""

    module: nn.Module
    attribute: str


class HSDPParam:
    def __init__(
        self,
        name: str,
        param: nn.Parameter,
        sites: list[Site],
        placement: Shard | None,
        mesh: DataParallelMesh,
        mp_policy: MixedPrecisionPolicy,
        offload_policy: OffloadPolicy,
    ) -> None:
        """Check and describe `param`. Nothing changes until `shard`."""
        self.name = name
        self.sites = sites
        self._slots = [(_torch.own_parameters(module), attribute) for module, attribute in sites]
        # Recurrent layers keep a list of their weights, which their `__setattr__` updates.
        self._watchful_sites = [
            site for site in sites if type(site.module).__setattr__ is not nn.Module.__setattr__
        ]
        self.mesh = mesh
        self.mp_policy = mp_policy
        self.offload = offload_policy if isinstance(offload_policy, CPUOffloadPolicy) else None
        self.dim = _check(param, placement)
        self.tp_layout = None
        if isinstance(param, DTensor):
            self.tp_layout = param._layout.grid.layout(param.placements, param.shape)
        self.layout = mesh.layout(
            InnerShard(self.dim) if param.ndim else REPLICATE, param.shape, self.tp_layout
        )
        self.shape = local_of(param).shape
        self.shard_numel = math.prod(self.layout.local_shape)
        self.shard_stride = dense_stride(self.layout.local_shape)
        length = self.shape[self.dim] if param.ndim else 1
        self.row_shape = (*self.shape[: self.dim], *self.shape[self.dim + 1 :])
        self.width = max(1, chunk_span(length, mesh.shard.size, 0)[1] * math.prod(self.row_shape))
        self.sharded = self._shown = param
        self.unsharded = nn.Parameter(requires_grad=False)  # Until the first gather.
        self.dtype: torch.dtype | None = None  # Of the shard, when `unsharded` was made.
        self._was_trainable = False  # What `unsharded.requires_grad` was last set to here.
        self.is_accumulating = False
        self._guards_gradient = False
        self._accumulated: Tensor | None = None

    def shard(self) -> None:
        original = self.sharded
        local = local_of(original).detach()
        if local.ndim:
            axis = self.mesh.shard
            span = chunk_span(local.shape[self.dim], axis.size, axis.position)
            local = local.narrow(self.dim, *span)
        self.sharded = nn.Parameter(wrap(self._store(local), self.layout), original.requires_grad)
        for key, value in vars(original).items():
            if not hasattr(self.sharded, key):
                setattr(self.sharded, key, value)
        vars(self.sharded)[SHARDED_AS] = self.name
        vars(original).update({SHARDED_AS: self.name, IS_NOT_THE_SHARD: True})
        self.show(self.sharded)

    def _store(self, local: Tensor) -> Tensor:
        """A copy of `local`, where shards and their gradients live."""
        if local.is_meta:
            return local.new_empty(local.shape)
        return self.new_shard(local.dtype).copy_(local)

    def new_shard(self, dtype: torch.dtype) -> Tensor:
        if self.offload and self.offload.pin_memory:
            return pinned_empty(self.layout.local_shape, dtype, self.mesh.device)
        device = "cpu" if self.offload else self.mesh.device
        return torch.empty(self.layout.local_shape, dtype=dtype, device=device)

    def show(self, param: nn.Parameter) -> None:
        self._shown = param
        for registry, attribute in self._slots:
            registry[attribute] = param
        for module, attribute in self._watchful_sites:
            setattr(module, attribute, param)

    def follow_replacement(self) -> None:
        """Take up a parameter that was assigned to a site, by `to_empty` for one."""
        for registry, attribute in self._slots:
            found = registry.get(attribute)
            if found is self._shown or found is self.sharded:
                continue
            if not (isinstance(found, DTensor) and self.fits(found)):
                raise RuntimeError(
                    f"parameter '{self.name}' was replaced after fully_shard, and is no longer a "
                    f"DTensor of shape {list(self.layout.shape)} with {self.layout.placements}; "
                    "change the model before sharding it, or use load_full_state_dict"
                )
            self.sharded = found  # type: ignore[assignment]
            self.show(self.sharded)
            return

    def follow_freezing(self) -> None:
        """Pass on to the shard a `requires_grad` that the user set on the gathered parameter."""
        if self.unsharded.requires_grad != self._was_trainable:
            self.sharded.requires_grad = self._was_trainable = not self._was_trainable

    def match_requires_grad(self) -> None:
        self.follow_freezing()
        if self.sharded.requires_grad != self._was_trainable:
            self.unsharded.requires_grad = self._was_trainable = not self._was_trainable

    def fits(self, tensor: DTensor) -> bool:
        found, wanted = tensor._layout, self.layout
        is_alike = (found.shape, found.placements) == (wanted.shape, wanted.placements)
        return is_alike and found.grid.identity == wanted.grid.identity

    def settle(self) -> None:
        """After the module was converted or loaded: tie again, and go back to host memory."""
        self.follow_replacement()
        vars(self.sharded)[SHARDED_AS] = self.name
        local = local_of(self.sharded)
        if not self.offload or local.is_meta:
            return
        if not local.is_cpu or (self.offload.pin_memory and not local.is_pinned()):
            self.sharded.data = wrap(self._store(local), self.layout)

    def make_unsharded(self) -> None:
        """See Note [One gathered parameter for ever]."""
        self.dtype = dtype = self.sharded.dtype
        if dtype.is_floating_point:
            dtype = self.mp_policy.param_dtype or dtype
        self.reduce_dtype = dtype if dtype.is_complex else self.mp_policy.reduce_dtype or dtype
        with torch.inference_mode(False):
            self.rows = torch.empty(
                self.mesh.shard.size, self.width, dtype=dtype, device=self.mesh.device
            )
            self.values = self.rows.view(-1)[: self.shape.numel()].view(self.shape)
            data = self.values.data
            if self.tp_layout:
                data = wrap(data, self.tp_layout)
            self.unsharded = nn.Parameter(data, dtype.is_floating_point or dtype.is_complex)
        self._was_trainable = self.unsharded.requires_grad
        self._guards_gradient = False
        if self._was_trainable and self.reduce_dtype != dtype:
            me = weakref.proxy(self)
            self.unsharded.register_post_accumulate_grad_hook(lambda _: me.on_gradient())
        vars(self.unsharded).update({SHARDED_AS: self.name, IS_NOT_THE_SHARD: True})
        OWNERS[id(self.unsharded)] = self
        self.storage = self.rows.untyped_storage()
        self.nbytes = self.storage.nbytes()
        self.storage.resize_(0)

    def to_row(self, local: Tensor) -> list[Tensor]:
        """The pieces of this rank's row. See Note [Rows]."""
        flat = (local.movedim(self.dim, 0) if self.dim else local).flatten()
        if self.shard_numel == self.width:
            return [flat]
        return [flat, flat.new_zeros(self.width - self.shard_numel)]

    def from_rows(self, flat: Tensor, shape: tuple[int, ...]) -> Tensor:
        """A view of `shape` on a flat run of rows, for a parameter not sharded on dim 0."""
        moved = flat[: math.prod(shape)].view(shape[self.dim], *self.row_shape)
        return moved.movedim(0, self.dim)

    def set_accumulating(self, is_accumulating: bool) -> None:
        self.is_accumulating = is_accumulating
        if is_accumulating and not self._guards_gradient and self.unsharded.requires_grad:
            self._guards_gradient = True
            me = weakref.proxy(self)
            self.unsharded.register_hook(lambda _: me.own_gradient())

    def own_gradient(self) -> None:
        """Autograd adds to `.grad` in place, though it may have given two the same memory."""
        grad = self.unsharded.grad
        if grad is not None and not grad.is_sparse and _torch.shares_memory(local_of(grad)):
            self.unsharded.grad = grad.clone()

    def on_gradient(self) -> None:
        """Over several microbatches, sum in `reduce_dtype` and not in the narrower one."""
        if self.is_accumulating:
            self._accumulated = self._pop_gradient().to(self.reduce_dtype)  # type: ignore[union-attr]

    def has_gradient(self) -> bool:
        return self._accumulated is not None or self.unsharded.grad is not None

    def _pop_gradient(self) -> Tensor | None:
        grad, self.unsharded.grad = self.unsharded.grad, None
        total, self._accumulated = self._accumulated, None
        if total is None or grad is None:
            return grad if total is None else total
        return total.add_(grad)

    def take_gradient(self) -> Tensor | None:
        """The gradient that is not yet reduced, with the sharded dim first."""
        grad = self._pop_gradient()
        if grad is None:
            return None
        if isinstance(grad, DTensor) and self.tp_layout:
            # Under sequence parallelism, a replicated weight's gradient is still Partial.
            grad = move(local_of(grad), grad._layout, self.tp_layout)
        if grad.is_sparse:
            grad = grad.to_dense()
        if not self.shape:
            return grad.expand(self.mesh.shard.size)
        if not self.shape.numel():
            return grad.new_zeros(1)
        return grad.movedim(self.dim, 0).contiguous() if self.dim else grad

    def drop_gradient(self) -> None:
        self.unsharded.grad = self._accumulated = None


def _check(param: nn.Parameter, placement: Shard | None) -> int:
    """The dim to shard."""
    if isinstance(param, nn.UninitializedParameter):
        raise ValueError("it is not initialised yet; run the lazy module once first")
    if isinstance(param, DTensor):
        if param._layout.is_partial or InnerShard in map(type, param.placements):
            raise ValueError(f"its placements {param.placements} must be Shard or Replicate")
    elif not issubclass(type(param), nn.Parameter):  # `isinstance` is true of any tensor subclass.
        raise ValueError(
            f"its type, {type(param)}, is not a plain tensor or this package's DTensor"
        )
    if param.layout != torch.strided:
        raise ValueError(f"it is not dense, but {param.layout}")
    if placement is None:
        return 0
    ndim = max(param.ndim, 1)
    if not (isinstance(placement, Shard) and -ndim <= placement.dim < ndim):
        raise ValueError(
            f"shard_placement_fn must return None or hyper_parallel's Shard of one of its "
            f"{param.ndim} dims, got {placement!r}"
        )
    return placement.dim % ndim
