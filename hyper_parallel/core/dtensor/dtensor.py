"""The tensor class, and the one autograd function that crosses between layouts.

`dispatch.py` gives the class its `__torch_dispatch__`, and `functions.py` its `__torch_function__`.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core._torch import (
    any_requires_grad,
    copy_lazy_flags,
    is_shared_gradient,
    make_wrapper,
    no_torch_function,
    prefer_foreach_for,
)

from . import saving
from .joining import infer_shape, with_first_replica, with_term_gradient
from .layout import Layout, gradient_layout, grid_of
from .mirror import Mirror
from .placements import Placement, check_placements
from .route import move, route

Placements = Sequence[Placement]


def _unhooked(name: str) -> property:
    """A tensor attribute that skips `__torch_function__`, which would triple its cost."""
    descriptor = getattr(Tensor, name)
    read, write = descriptor.__get__, descriptor.__set__

    def get(self: Tensor) -> Any:
        with no_torch_function():
            return read(self)

    def set_(self: Tensor, value: Any) -> None:
        with no_torch_function():
            write(self, value)

    return property(get, set_, lambda self: set_(self, None))


class DTensor(Tensor):
    """A tensor spread over a device mesh, which computes as the whole tensor would."""

    _local_tensor: Tensor
    _layout: Layout
    _mirror: Mirror | None = None

    def __new__(cls, local: Tensor, layout: Layout) -> "DTensor":
        return wrap(local, layout)

    def __init__(self, local: Tensor, layout: Layout) -> None:
        pass

    @property
    def device_mesh(self) -> DeviceMesh:
        return self._layout.mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self._layout.placements

    @staticmethod
    def from_local(
        local_tensor: Tensor,
        device_mesh: DeviceMesh | None = None,
        placements: Placements | None = None,
        *,
        run_check: bool | None = None,
        shape: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
        grad_placements: Placements | None = None,
    ) -> "DTensor":
        """Join the ranks' tensors, differentiably and without copying them.

        Without `shape`, sharded ranks exchange their sizes, so that uneven shards come out right.
        `run_check=False` promises even shards and skips that. `run_check=True` also compares the
        sizes on the other axes, and broadcasts replicated values from the first rank.
        """
        caller = "DTensor.from_local"
        if not isinstance(local_tensor, Tensor) or isinstance(local_tensor, DTensor):
            raise TypeError(
                f"{caller} takes a plain tensor, not {type(local_tensor).__name__}; "
                "to change a DTensor's placements, use redistribute"
            )
        grid = grid_of(device_mesh)
        ndim = local_tensor.ndim if shape is None else len(shape)
        placed = check_placements(caller, placements, len(grid.sizes), ndim)
        if local_tensor.device.type not in (grid.mesh.device_type, "meta"):
            local_tensor = local_tensor.to(grid.mesh.device_type)
        if shape is None or run_check:
            found = infer_shape(local_tensor, grid, placed, run_check)
            shape = found if shape is None else shape
        layout = grid.layout(placed, tuple(shape), None if stride is None else tuple(stride))
        if not grid.axes:
            local_tensor = local_tensor.flatten()[:0]
        elif local_tensor.shape != layout.local_shape:
            raise ValueError(
                f"{caller}: under {placed}, this rank's shard of {list(shape)} has shape "
                f"{list(layout.local_shape)}, not {list(local_tensor.shape)}; cut shards as "
                "torch.chunk does, or use distribute_tensor"
            )
        if run_check:
            local_tensor = with_first_replica(local_tensor, layout)
        if layout.is_partial and local_tensor.requires_grad:
            local_tensor = with_term_gradient(local_tensor, layout)
        return cross(local_tensor, layout, layout, _gradient(caller, layout, grad_placements))

    def to_local(self, *, grad_placements: Placements | None = None) -> Tensor:
        """This rank's shard, sharing memory. `grad_placements` says how its gradient lies."""
        layout = self._layout
        return cross(
            self, layout, layout, None, _gradient("to_local", layout, grad_placements), True
        )

    def full_tensor(self, *, grad_placements: Placements | None = None) -> Tensor:
        """The whole tensor, on every rank of the mesh."""
        layout = self._layout
        whole = layout.placed(layout.grid.replicated)
        gradient = _gradient("full_tensor", whole, grad_placements)
        return cross(self, layout, whole, None, gradient, True)

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Placements | None = None,
        *,
        async_op: bool = False,
        forward_dtype: torch.dtype | None = None,
        backward_dtype: torch.dtype | None = None,
    ) -> "DTensor":
        """The same tensor under other placements. `async_op` is accepted and has no effect."""
        layout = self._layout
        if device_mesh is not None and grid_of(device_mesh).identity != layout.grid.identity:
            raise ValueError(
                f"redistribute cannot move a tensor from {layout.mesh} to {device_mesh}; "
                "call full_tensor(), then distribute_tensor() on the other mesh"
            )
        if placements is None:
            raise ValueError("redistribute needs placements, one per mesh axis")
        placed = check_placements("redistribute", placements, len(layout.grid.sizes), layout.ndim)
        tensor: Any = self if forward_dtype is None else self.to(forward_dtype)
        return cross(tensor, tensor._layout, layout.placed(placed), dtype=backward_dtype)

    grad = _unhooked("grad")
    grad_fn = _unhooked("grad_fn")
    is_leaf = _unhooked("is_leaf")
    requires_grad = _unhooked("requires_grad")
    _version = _unhooked("_version")
    shape = property(lambda self: self._layout.shape)
    ndim = property(lambda self: self._layout.ndim)
    dtype = property(lambda self: self._local_tensor.dtype)
    device = property(lambda self: self._local_tensor.device)
    is_sparse = False

    def dim(self) -> int:
        return self._layout.ndim

    def size(self, dim: int | None = None) -> Any:
        return self._layout.shape if dim is None else self._layout.shape[dim]

    def is_floating_point(self) -> bool:
        return self._local_tensor.is_floating_point()

    def numel(self) -> int:
        return self._layout.numel

    @property
    def data(self) -> Tensor:
        with no_torch_function():
            return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, DTensor):
            raise TypeError("a DTensor's data must be a DTensor; use distribute_tensor first")
        with no_torch_function():
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self._local_tensor, self._layout = value._local_tensor, value._layout
        self._mirror = value._mirror

    def tolist(self) -> Any:
        return self.detach().full_tensor().tolist()  # type: ignore[attr-defined]

    def numpy(self, *, force: bool = False) -> Any:
        raise TypeError("a DTensor has no numpy(); call full_tensor() or to_local() first")

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and self.ndim == 0 else format(repr(self), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"DTensor(local_tensor={self._local_tensor}, shape={list(self.shape)}, "
            f"device_mesh={self.device_mesh}, placements={self.placements})"
        )

    def _attributes(self) -> dict[str, Any]:
        own = ("_local_tensor", "_layout", "_mirror")
        return {name: value for name, value in vars(self).items() if name not in own}

    def __deepcopy__(self, memo: dict) -> "DTensor":
        if not self.is_leaf:
            raise RuntimeError("only a leaf DTensor can be deep-copied; detach() it first")
        clone = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        clone.grad = copy.deepcopy(self.grad, memo)
        vars(clone).update(copy.deepcopy(self._attributes(), memo))
        return clone  # type: ignore[return-value]

    def __reduce_ex__(self, protocol: Any) -> tuple:
        layout = saving.describe(self._layout)
        return rebuild, (local_of(self), layout, self.requires_grad, self._attributes())

    # With these two, Module.to and to_empty swap whole parameters and not only their `.data`.
    def __tensor_flatten__(self) -> tuple[list[str], Layout]:
        return ["_local_tensor"], self._layout

    @staticmethod
    def __tensor_unflatten__(inner: dict, layout: Layout, size: Any, stride: Any) -> "DTensor":
        return wrap(inner["_local_tensor"], layout)

    def __create_write_items__(self, fqn: str, value: Any) -> list:
        return saving.write_items(fqn, self._local_tensor, self._layout)

    def __create_chunk_list__(self) -> list:
        return saving.chunks(self._layout)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return local_of(self)


def wrap(local: Tensor, layout: Layout) -> DTensor:
    """A DTensor around `local` itself: no autograd, communication, copy or check."""
    tensor = make_wrapper(
        DTensor,
        layout.shape,
        layout.stride,
        layout.start,
        None,
        local.dtype,
        torch.strided,
        local.device,
    )
    tensor._local_tensor = local
    tensor._layout = layout
    return tensor


def wrap_view(local: Tensor, layout: Layout, mirror: Mirror | None) -> DTensor:
    """As `wrap`, for a shard that may be lazily conjugated or a view of a mirror's copy."""
    tensor = wrap(local, layout)
    if local.is_conj() or local.is_neg():
        copy_lazy_flags(local, tensor)
    if mirror is not None:
        tensor._mirror = mirror
    return tensor


def local_of(tensor: Tensor) -> Tensor:
    """A DTensor's shard, outside autograd; any other tensor as it is."""
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor._mirror is not None:
        tensor._mirror.refresh()
    return tensor._local_tensor


def rebuild(local: Tensor, layout: dict, requires_grad: bool, attributes: dict) -> DTensor:
    """What `torch.load` calls. Saved files name this function, so it never moves."""
    tensor = wrap(local, saving.restore(layout))
    vars(tensor).update(attributes)
    tensor.requires_grad = requires_grad
    return tensor


def _gradient(caller: str, layout: Layout, placements: Placements | None) -> Layout | None:
    if placements is None:
        return None
    return layout.placed(check_placements(caller, placements, len(layout.grid.sizes), layout.ndim))


class _Crossing(NamedTuple):
    source: Layout
    target: Layout
    source_gradient: Layout | None
    target_gradient: Layout | None
    to_plain: bool
    dtype: torch.dtype | None


def _carry(tensor: Tensor, source: Layout, target: Layout, to_plain: bool) -> Tensor:
    if isinstance(tensor, DTensor):
        local, mirror = local_of(tensor), tensor._mirror
    else:
        local, mirror = tensor.detach(), None
    moved = move(local, source, target)
    return moved if to_plain else wrap_view(moved, target, mirror if moved is local else None)


class _Cross(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, crossing: _Crossing) -> Tensor:
        ctx.crossing, ctx.from_plain = crossing, not isinstance(tensor, DTensor)
        result = _carry(tensor, crossing.source, crossing.target, crossing.to_plain)
        # Autograd is about to claim the result, which must not be a DTensor's own shard.
        return result.detach() if crossing.to_plain else result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        source, target, wanted, found, to_plain, dtype = ctx.crossing
        if dtype is not None:
            grad = grad.to(dtype)
        if isinstance(grad, DTensor) and to_plain:
            grad = grad.full_tensor()
        elif isinstance(grad, DTensor):
            found = grad._layout
        elif not to_plain:
            found = target.placed(target.grid.replicated)
        found = found or gradient_layout(target)
        wanted = wanted or gradient_layout(source)
        if wanted.placements == found.placements:
            wanted = found
        if not ctx.from_plain and not route(found, wanted):
            if isinstance(grad, DTensor) and wanted is found:
                return grad, None
            # A leaf takes a gradient that only it holds as its own, and a new wrapper looks so.
            if is_shared_gradient(grad) or not grad.is_contiguous():
                grad = grad.clone(memory_format=torch.contiguous_format)
        # In a second derivative, plain shards lie as they did in forward.
        return cross(
            grad, found, wanted, target if to_plain else None, source, ctx.from_plain
        ), None


def cross(
    tensor: Tensor,
    source: Layout,
    target: Layout,
    source_gradient: Layout | None = None,
    target_gradient: Layout | None = None,
    to_plain: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    """Take a DTensor or a plain shard from `source` to `target`, differentiably.

    The result is a plain shard if `to_plain`; its gradient is then read as `target_gradient`.
    The gradient is handed back as `source_gradient`, after travelling as `dtype`.
    """
    if torch.is_grad_enabled() and any_requires_grad(tensor):
        crossing = _Crossing(source, target, source_gradient, target_gradient, to_plain, dtype)
        with no_torch_function():
            return _Cross.apply(tensor, crossing)
    return _carry(tensor, source, target, to_plain)


torch.serialization.add_safe_globals([rebuild])
prefer_foreach_for(DTensor)
