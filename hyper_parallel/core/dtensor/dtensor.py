"""The tensor class, and the one autograd function that crosses between layouts.

`dispatch.py` gives the class its `__torch_dispatch__`, and `functions.py` its `__torch_function__`.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core._torch import (
    any_requires_grad,
    bare_apply,
    copy_lazy_flags,
    in_forward_ad,
    is_shared_gradient,
    make_wrapper,
    no_torch_function,
    prefer_foreach_for,
)

from . import saving
from .joining import join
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
        local_tensor, layout = join(local_tensor, device_mesh, placements, run_check, shape, stride)
        return cross(local_tensor, layout, layout, _gradient(caller, layout, grad_placements))

    def to_local(self, *, grad_placements: Placements | None = None) -> Tensor:
        """This rank's shard, sharing memory. `grad_placements` says how its gradient lies."""
        layout = self._layout
        gradient = _gradient("to_local", layout, grad_placements)
        return cross(self, layout, layout, None, gradient, True, as_view=True)

    def full_tensor(self, *, grad_placements: Placements | None = None) -> Tensor:
        """A copy of the whole tensor, on every rank of the mesh."""
        layout = self._layout
        whole = layout.placed(layout.grid.replicated)
        gradient = _gradient("full_tensor", whole, grad_placements)
        result = cross(self, layout, whole, None, gradient, True)
        return result if route(layout, whole) else result.clone()

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Placements | None = None,
        *,
        async_op: bool = False,
        forward_dtype: torch.dtype | None = None,
        backward_dtype: torch.dtype | None = None,
    ) -> "DTensor":
        """A copy under other placements, or a view under its own. `async_op` has no effect."""
        layout = self._layout
        if device_mesh is not None and grid_of(device_mesh).identity != layout.grid.identity:
            raise ValueError(
                f"redistribute cannot move a tensor from {layout.mesh} to {device_mesh}; "
                "call full_tensor(), then distribute_tensor() on the other mesh"
            )
        if placements is None:
            raise ValueError("redistribute needs placements, one per mesh axis")
        placed = check_placements("redistribute", placements, len(layout.grid.sizes), layout.ndim)
        target = layout.placed(placed)
        casts = forward_dtype not in (None, self.dtype)
        if not casts and layout.placements == target.placements:
            return _view_settling_gradient(self, backward_dtype)
        result = cross(self, layout, target, dtypes=(forward_dtype, backward_dtype))
        return result if casts or route(layout, target) else result.clone()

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

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a DTensor has no memory to export; call full_tensor() or to_local() first")

    def share_memory_(self) -> "DTensor":
        self._local_tensor.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._local_tensor.is_shared()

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

    # torch.compile fixes how a gradient lies before it has seen one.
    def __coerce_tangent_metadata__(self) -> Tensor:
        return self.__coerce_same_metadata_as_tangent__(gradient_layout(self._layout))

    def __coerce_same_metadata_as_tangent__(self, layout: Layout, kind: Any = None) -> Tensor:
        return cross(self, self._layout, layout)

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


def _view_settling_gradient(tensor: DTensor, dtype: torch.dtype | None) -> DTensor:
    """A true view, so that autograd follows writes to it."""
    wanted = gradient_layout(tensor._layout)

    def settle(grad: Any) -> Any:
        if not isinstance(grad, DTensor) or grad.placements == wanted.placements:
            return grad
        return cross(grad, grad._layout, wanted, dtypes=(dtype, None)).to(grad.dtype)

    with no_torch_function():
        view: Any = tensor[...]
        if view.requires_grad:
            view.register_hook(settle)
    return view


def _carry(tensor: Tensor, source: Layout, target: Layout, to_plain: bool, dtype: Any) -> Tensor:
    local = local_of(tensor).detach()
    moved = move(local if dtype is None else local.to(dtype), source, target)
    if to_plain:
        return moved
    return wrap_view(moved, target, getattr(tensor, "_mirror", None) if moved is local else None)


class _Cross(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, crossing: tuple, as_view: bool) -> Tensor:
        ctx.crossing, ctx.from_plain = crossing, not isinstance(tensor, DTensor)
        source, target, _, _, to_plain, dtypes = crossing
        result = _carry(tensor, source, target, to_plain, dtypes[0])
        return result[...] if as_view else result

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        source, target, _, _, to_plain, dtypes = ctx.crossing
        found = getattr(tangent, "_layout", source)
        return cross(tangent, found, target, None, None, to_plain, dtypes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        source, target, wanted, found, to_plain, dtypes = ctx.crossing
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
                return grad, None, None
            # A leaf takes a gradient that only it holds as its own, and a new wrapper looks so.
            if is_shared_gradient(grad) or not grad.is_contiguous():
                grad = grad.clone(memory_format=torch.contiguous_format)
        # In a second derivative, plain shards lie as they did in forward.
        plain_layout = target if to_plain else None
        grad = cross(grad, found, wanted, plain_layout, source, ctx.from_plain, dtypes[::-1])
        return grad, None, None


_apply_cross = bare_apply(_Cross)


def cross(
    tensor: Tensor,
    source: Layout,
    target: Layout,
    source_gradient: Layout | None = None,
    target_gradient: Layout | None = None,
    to_plain: bool = False,
    dtypes: tuple[torch.dtype | None, ...] = (None, None),
    as_view: bool = False,
) -> Any:
    """Take a DTensor or a plain shard from `source` to `target`, differentiably.

    The result is a plain shard if `to_plain`; its gradient is then read as `target_gradient`.
    The gradient is handed back as `source_gradient`. Values and gradient travel as `dtypes`.
    Autograd cannot follow a write to the result back to `tensor`; `as_view` makes it refuse one.
    """
    if (torch.is_grad_enabled() and any_requires_grad(tensor)) or in_forward_ad():
        crossing = source, target, source_gradient, target_gradient, to_plain, dtypes
        with no_torch_function():
            return _apply_cross(tensor, crossing, as_view)
    return _carry(tensor, source, target, to_plain, dtypes[0])


torch.serialization.add_safe_globals([rebuild])
prefer_foreach_for(DTensor)
