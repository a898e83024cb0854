"""The styles that only redistribute what goes into a module or comes out of it."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core.dtensor import Placement

from .region import Region
from .styles import ParallelStyle

Layouts = Placement | Sequence[Placement | None] | None


def _paired(name: str, given: Layouts, desired: Layouts) -> tuple[tuple, tuple]:
    first, second = (
        tuple(v) if isinstance(v, Sequence) else (v,) if v else () for v in (given, desired)
    )
    if len(first) != len(second):
        raise ValueError(
            f"{name} has {len(first)} placements and desired_{name} has {len(second)}; "
            "give one of each per value, and None for those to leave alone"
        )
    return first, second


def _prepare(region: Region, to_plain: bool, value: Any, given: Any, desired: Any) -> Any:
    if given is None or value is None:
        return value
    if not isinstance(value, Tensor):
        raise TypeError(f"{given} was given for a {type(value).__name__}; give None for it instead")
    source = region.layout(value, given)
    return region.convert(value, source, desired or source.placements[0], to_plain)


def _prepare_all(
    region: Region, to_plain: bool, values: tuple, given: tuple, desired: tuple
) -> tuple:
    if len(values) != len(given):
        raise ValueError(
            f"the module has {len(values)} positional values, but its style has {len(given)} "
            "layouts; give one per value, and None for those to leave alone"
        )
    return tuple(map(functools.partial(_prepare, region, to_plain), values, given, desired))


class PrepareModuleInput(ParallelStyle):
    """Takes the inputs to lie as `input_layouts`, and moves them to `desired_input_layouts`."""

    def __init__(
        self,
        *,
        input_layouts: Layouts = None,
        desired_input_layouts: Layouts = None,
        input_kwarg_layouts: dict[str, Placement] | None = None,
        desired_input_kwarg_layouts: dict[str, Placement] | None = None,
        use_local_output: bool = False,
    ) -> None:
        self.input_layouts, self.desired_input_layouts = _paired(
            "input_layouts", input_layouts, desired_input_layouts
        )
        self.input_kwarg_layouts = input_kwarg_layouts or {}
        self.desired_input_kwarg_layouts = desired_input_kwarg_layouts or {}
        if self.input_kwarg_layouts.keys() != self.desired_input_kwarg_layouts.keys():
            raise ValueError(
                "input_kwarg_layouts and desired_input_kwarg_layouts need the same names"
            )
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        hook = functools.partial(self._before, Region.of(device_mesh))
        module.register_forward_pre_hook(hook, with_kwargs=True)
        return module

    def _before(
        self, region: Region, _: nn.Module, args: tuple, kwargs: dict
    ) -> tuple[tuple, dict]:
        to_plain = self.use_local_output
        if self.input_layouts:
            args = _prepare_all(
                region, to_plain, args, self.input_layouts, self.desired_input_layouts
            )
        given, desired = self.input_kwarg_layouts.get, self.desired_input_kwarg_layouts.get
        return args, {
            name: _prepare(region, to_plain, value, given(name), desired(name))
            for name, value in kwargs.items()
        }


class PrepareModuleOutput(ParallelStyle):
    """Takes the outputs to lie as `output_layouts`, and moves them to `desired_output_layouts`."""

    def __init__(
        self,
        *,
        output_layouts: Layouts,
        desired_output_layouts: Layouts,
        use_local_output: bool = True,
    ) -> None:
        self.output_layouts, self.desired_output_layouts = _paired(
            "output_layouts", output_layouts, desired_output_layouts
        )
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module.register_forward_hook(functools.partial(self._after, Region.of(device_mesh)))
        return module

    def _after(self, region: Region, _: nn.Module, __: Any, output: Any) -> Any:
        several = isinstance(output, tuple)
        layouts = self.output_layouts, self.desired_output_layouts
        values = _prepare_all(
            region, self.use_local_output, output if several else (output,), *layouts
        )
        return values if several else values[0]


class PrepareModuleInputOutput(ParallelStyle):
    """Both of the above. `use_local_input` is the first's `use_local_output`."""

    def __init__(
        self,
        *,
        output_layouts: Layouts,
        desired_output_layouts: Layouts,
        use_local_input: bool = False,
        use_local_output: bool = True,
        **inputs: Any,
    ) -> None:
        self.inputs = PrepareModuleInput(use_local_output=use_local_input, **inputs)
        self.outputs = PrepareModuleOutput(
            output_layouts=output_layouts,
            desired_output_layouts=desired_output_layouts,
            use_local_output=use_local_output,
        )

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        return self.outputs._apply(self.inputs._apply(module, device_mesh), device_mesh)
