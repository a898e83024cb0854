"""One operator on one set of layouts: what to move, what to run, and how the results lie."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core._torch import heeding_lazy_flags, increment_version

from .dtensor import DTensor, local_of, wrap, wrap_view
from .layout import Grid, Layout, dense_stride
from .mirror import Mirror, live_mirrors, note_writes, write_back
from .placements import MAX, MIN, PRODUCT, REPLICATE
from .planner import choose
from .route import move, route
from .schema import Operator, map_tensors, tensors_in
from .signature import Call, Chosen, Operand, Signature


def arranged(local: Tensor, layout: Layout) -> Tensor:
    """`local` with its dims in the layout's order in memory.

    Global strides steer torch's own code, so they may depend on nothing that differs between
    ranks, as a shard's strides do. The shard is made to follow them, and nearly always does.
    """
    if layout.order is None:
        return local.contiguous()
    ordered = local.permute(layout.order)
    if ordered.is_contiguous():
        return local
    return ordered.contiguous().permute([layout.order.index(dim) for dim in range(layout.ndim)])


def order_like(tensors: Sequence[Operand], ndim: int) -> tuple[int, ...] | None:
    """The memory order of the first of the largest inputs that is not expanded."""
    alike = [t.layout for t in tensors if t.ndim == ndim and 0 not in t.layout.stride]
    return max(alike, key=lambda layout: layout.numel).order if alike else None


def after_write(tensors: Sequence[Tensor]) -> None:
    """To be called once the shards of `tensors` have been written."""
    written = [(t._local_tensor, t._mirror) for t in tensors if isinstance(t, DTensor)]
    # Autograd may have saved the shard itself, which is not counted below the dispatcher.
    increment_version([local for local, _ in written])
    if live_mirrors:
        note_writes(written)


def _identity(layout: Layout, dtype: torch.dtype) -> Any:
    if MAX not in layout.placements and MIN not in layout.placements:
        return PRODUCT in layout.placements
    if dtype is torch.bool:
        return MIN in layout.placements
    if dtype.is_floating_point:
        return math.inf if MIN in layout.placements else -math.inf
    return torch.iinfo(dtype).max if MIN in layout.placements else torch.iinfo(dtype).min


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (list, tuple)) else [result]


def run_on_meta(operator: Operator, call: Call) -> Any:
    """The results for whole tensors, without their values."""

    def to_meta(value: Any) -> Any:
        if not isinstance(value, Operand):
            return type(value)(map(to_meta, value)) if type(value) in (list, tuple) else value
        storage = torch.empty(1 << 56, dtype=value.dtype, device="meta")
        return storage.as_strided(value.shape, value.layout.stride, value.layout.start)

    args = to_meta(call.given[0])
    kwargs = {name: to_meta(value) for name, value in call.given[1].items()}
    if "device" in kwargs:
        kwargs.update(device="meta", pin_memory=None)
    if operator.name == "view" and "size" in operator.positions:
        return args[0].reshape(args[1])
    return operator.op(*args, **kwargs)


class Plan:
    """`signature` is `None` for an operator that runs on whole tensors."""

    def __init__(
        self, operator: Operator, grid: Grid, call: Call, signature: Signature | None
    ) -> None:
        self.operator, self.grid, self.tensors = operator, grid, call.tensors
        # Without a rule, shapes may depend on the values, as those of `nonzero` do.
        self.shapes_vary = signature is None and bool(grid.axes)
        self.signature = signature = signature or Signature([])
        written: list = [*signature.writes]
        for name in operator.written:
            written += _listed(call.get(name))
        self.written = [index for index, t in enumerate(call.tensors) if t in written]
        options = signature.options
        if operator.in_place:
            options = [option for option in options if option.outputs[0] is option.inputs[0]]
        self.choice = choose(grid, call.tensors, options, written)
        self.sources = [tensor.layout for tensor in call.tensors]
        self.targets = [self.choice.input(i, source) for i, source in enumerate(self.sources)]
        self.moves = [
            index
            for index, (source, target) in enumerate(zip(self.sources, self.targets, strict=True))
            if source is not target and route(source, target)
        ]
        self.whole = not any(self.choice.options)
        self.idle = not grid.axes or (
            not signature.takes_empty
            and any(0 in target.local_shape and target.numel for target in self.targets)
            and not any(option and REPLICATE in option.outputs for option in self.choice.options)
        )
        self.layouts: list[Any] | None = None
        if self.idle or signature.meta:
            try:
                self.sketch = run_on_meta(operator, call)
                self.layouts = self._layouts(self.sketch, is_global=True)
            except NotImplementedError:
                if signature.meta or not grid.axes:
                    raise
                # With no meta kernel to give the shapes, the real one must take the empty shard.
                self.idle = False
        self._prepare_kernel(len(call.given[0]))
        self.arranges = bool(grid.axes) and not operator.is_view

    def _prepare_kernel(self, positional: int) -> None:
        operator, signature = self.operator, self.signature
        self.kernel, self.local_arguments = operator.call, []
        if not (self.idle or self.whole):
            chosen = Chosen(dict(zip(self.tensors, self.targets, strict=True)), self.layouts or [])
            if signature.kernel:
                self.kernel = signature.kernel(operator.call, chosen)
            local = signature.local_arguments(chosen) if signature.local_arguments else {}
            for name, value in local.items():
                if operator.positions[name] < positional:
                    self.local_arguments.append((operator.positions[name], value))
                else:
                    self.kernel = functools.partial(self.kernel, **{name: value})
        # Nothing to do but call the operator on the shards as they are.
        self.is_direct = self.kernel is operator.call and not (
            self.moves or self.idle or self.local_arguments or self.shapes_vary
        )
        if any(tensor.dtype.is_complex for tensor in self.tensors):
            self.kernel = heeding_lazy_flags(self.kernel)

    def _layouts(self, result: Any, is_global: bool) -> list[Layout | None]:
        layouts: list[Layout | None] = []
        for index, output in enumerate(_listed(result)):
            if not isinstance(output, Tensor):
                layouts.append(None)
                continue
            shape = output.shape if is_global else self.choice.global_shape(index, output.shape)
            if self.whole or self.signature.meta:
                stride = output.stride()
            else:
                keeps = self.signature.keeps_order
                stride = dense_stride(
                    shape, order_like(self.tensors, len(shape)) if keeps else None
                )
            start = int(output.storage_offset()) if is_global else 0
            layouts.append(self.grid.layout(self.choice.placements(index), shape, stride, start))
        return layouts

    def run(self, args: Sequence[Any], kwargs: dict, shards: list, shard_kwargs: dict) -> Any:
        is_view = self.operator.is_view
        mirror = args[0]._mirror if is_view else None
        if self.moves:
            moved = self._move(tensors_in(args, kwargs))
            remaining = iter(moved)
            shards, shard_kwargs = map_tensors(lambda _: next(remaining), args, kwargs)
            if is_view and 0 in self.moves:
                source = local_of(args[0]), self.sources[0]
                mirror = Mirror(*source, mirror, moved[0], self.targets[0])
        for position, value in self.local_arguments:
            shards[position] = value
        if self.idle:
            result = self._fill_in(
                kwargs.get("device") or tensors_in(shards, shard_kwargs)[0].device
            )
        elif self.operator.name == "view":
            result, mirror = self._view(shards, mirror)
        else:
            result = self.kernel(*shards, **shard_kwargs)
        if self.written:
            tensors = tensors_in(args, kwargs)
            for index in self.written:
                if index in self.moves:
                    local = local_of(tensors[index])
                    write_back(local, self.sources[index], moved[index], self.targets[index])
            after_write([tensors[index] for index in self.written])
            if self.operator.in_place:
                return args[0] if self.operator.outputs else None
        if self.shapes_vary:
            [result], _ = map_tensors(lambda t: self._wrap_whole(t, mirror), [result], {})
            return result
        if self.layouts is None:
            self.layouts = self._layouts(result, is_global=False)
        if not isinstance(result, (list, tuple)):
            return self._wrap(result, self.layouts[0], mirror)
        pairs = zip(result, self.layouts, strict=True)
        return type(result)([self._wrap(local, layout, mirror) for local, layout in pairs])

    def _move(self, tensors: list[Tensor]) -> list[Tensor]:
        moved = [local_of(tensor) for tensor in tensors]
        done: dict[tuple[int, Layout], Tensor] = {}
        for index in self.moves:
            target = self.targets[index]
            key = (id(tensors[index]), target)
            if key not in done:
                done[key] = arranged(move(moved[index], self.sources[index], target), target)
            moved[index] = done[key]
        return moved

    def _view(self, shards: list, mirror: Mirror | None) -> tuple[Tensor, Mirror | None]:
        try:
            return self.kernel(*shards), mirror
        except RuntimeError:
            # The shard's strides forbid what the global strides may allow.
            copy, layout = shards[0].contiguous(), self.targets[0]
            return self.kernel(copy, *shards[1:]), Mirror(shards[0], layout, mirror, copy, layout)

    def _fill_in(self, device: torch.device) -> Any:
        outputs = [
            torch.full(
                layout.local_shape, _identity(layout, like.dtype), dtype=like.dtype, device=device
            )
            if layout
            else like
            for like, layout in zip(_listed(self.sketch), self.layouts or (), strict=True)
        ]
        return type(self.sketch)(outputs) if isinstance(self.sketch, (list, tuple)) else outputs[0]

    def _wrap_whole(self, local: Tensor, mirror: Mirror | None) -> Tensor:
        if local.layout is not torch.strided:
            raise NotImplementedError(
                f"{self.operator.op} gives a {local.layout} tensor, which a DTensor cannot hold; "
                "call full_tensor() first"
            )
        start = int(local.storage_offset()) if self.operator.is_view else 0
        layout = self.grid.layout(self.grid.replicated, local.shape, local.stride(), start)
        return self._wrap(local, layout, mirror)

    def _wrap(self, local: Any, layout: Layout | None, mirror: Mirror | None) -> Any:
        if layout is None or local is None:
            return local
        if self.arranges and layout.is_dense:
            local = arranged(local, layout)
            if not local.is_complex():
                return wrap(local, layout)
        return wrap_view(local, layout, mirror)
