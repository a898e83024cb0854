"""What the styles on one mesh share, and how a tensor enters and leaves a styled module."""

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakIdKeyDictionary

from hyper_parallel.core._torch import root_mesh, write_count
from hyper_parallel.core.dtensor import DTensor, Placement, distribute_tensor
from hyper_parallel.core.dtensor.dtensor import cross
from hyper_parallel.core.dtensor.joining import infer_shape
from hyper_parallel.core.dtensor.layout import Grid, Layout, grid_of
from hyper_parallel.core.dtensor.placements import REPLICATE, SUM, check_placements


@functools.lru_cache(maxsize=4096)
def layout_of(grid: Grid, placement: Placement, shape: tuple[int, ...]) -> Layout:
    return grid.layout(check_placements("a parallel style", [placement], 1, len(shape)), shape)


class _Gathered(NamedTuple):
    source: weakref.ref
    state: tuple
    whole: Tensor
    readers: set[int]


_regions: weakref.WeakValueDictionary[tuple, "Region"] = weakref.WeakValueDictionary()


class Region:
    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.grid = mesh, grid_of(mesh)
        # From each original parameter to its replacement, so that tied weights stay tied.
        self.sharded = WeakIdKeyDictionary()
        # The dims of which uneven shards have left as plain tensors, and so may come back.
        self.uneven_dims: set[int] = set()
        self._gathered: _Gathered | None = None

    @staticmethod
    def of(mesh: DeviceMesh) -> "Region":
        return _regions.setdefault((id(root_mesh(mesh)), grid_of(mesh)), Region(mesh))

    def __reduce__(self) -> tuple:
        return Region.of, (self.mesh,)

    def __deepcopy__(self, memo: dict) -> "Region":
        return self

    def shard(self, module: nn.Module, name: str, placement: Placement, source: int | None) -> None:
        original = getattr(module, name)
        parameter = self.sharded.get(original, original)
        if not isinstance(parameter, DTensor):
            values = distribute_tensor(original, self.mesh, [placement], src_data_rank=source)
            parameter = self.sharded[original] = nn.Parameter(values, original.requires_grad)
        elif parameter.placements != (placement,):
            raise ValueError(
                f"{type(module).__name__}.{name} is already {parameter.placements}, and this style "
                f"needs {placement}; give each module one style, and tied weights matching ones"
            )
        module.register_parameter(name, parameter)

    def layout(self, tensor: Tensor, placement: Placement, features: int | None = None) -> Layout:
        """A DTensor's own layout; for a plain tensor, the one in which it is `placement`.

        `features` is the whole length of the last dim, where the module knows it.
        """
        if isinstance(tensor, DTensor):
            layout = tensor._layout
            if layout.grid is not self.grid and layout.grid.identity != self.grid.identity:
                raise ValueError(
                    f"a parallel style on {self.mesh} got a DTensor on {layout.mesh}; "
                    "pass to_local(), or a DTensor on the style's own mesh"
                )
            return layout
        layout = layout_of(self.grid, placement, tensor.shape)
        for dim in layout.cuts:
            if features is not None and dim == layout.ndim - 1:
                shape = (*tensor.shape[:-1], features)
            else:
                check = None if dim in self.uneven_dims else False
                shape = infer_shape(tensor, self.grid, layout.placements, check)
            layout = layout_of(self.grid, placement, shape)
            if layout.local_shape != tensor.shape:
                raise ValueError(
                    f"a parallel style expects a {placement} shard of shape "
                    f"{list(layout.local_shape)}, not {list(tensor.shape)}; set input_layouts to "
                    "how the input lies"
                )
        return layout

    def convert(self, tensor: Tensor, source: Layout, placement: Placement, to_plain: bool) -> Any:
        target = layout_of(self.grid, placement, source.shape)
        if source.placements == target.placements:
            target = source
        if to_plain and not target.is_even:
            self.uneven_dims.update(target.cuts)
        if source is target and to_plain != isinstance(tensor, DTensor):
            return tensor
        return cross(tensor, source, target, to_plain=to_plain)

    def gather(self, tensor: Tensor, placement: Placement, reader: nn.Linear) -> Tensor:
        """The whole input of a column-wise layer, whose gradient each rank has a term of.

        Layers that read one input in turn (gate and up; query, key and value) share the result,
        so that it is gathered once and its gradient is summed once.
        """
        tracked = not torch.is_inference_mode_enabled() and not tensor.is_inference()
        state = placement, write_count(tensor), torch.is_grad_enabled(), tensor.requires_grad
        last = self._gathered
        if (
            tracked
            and last
            and last.source() is tensor
            and last.state == state
            and id(reader) not in last.readers
        ):
            last.readers.add(id(reader))
            return last.whole
        source = self.layout(tensor, placement, reader.in_features)
        terms = layout_of(self.grid, SUM, source.shape)
        # More terms may reach a replicated DTensor, so their sum is left to whatever made it.
        wanted = terms if source.is_replicated and isinstance(tensor, DTensor) else None
        whole = cross(
            tensor, source, layout_of(self.grid, REPLICATE, source.shape), wanted, terms, True
        )
        self._gathered = (
            _Gathered(weakref.ref(tensor, self.forget), state, whole, {id(reader)})
            if tracked
            else None
        )
        return whole

    def forget(self, _: Any = None) -> None:
        self._gathered = None
