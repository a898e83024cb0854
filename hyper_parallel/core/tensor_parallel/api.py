"""Applies styles to the submodules that a plan names."""

import copy
import fnmatch
import warnings
from collections.abc import Iterator, Mapping

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core._torch import own_modules, own_parameters
from hyper_parallel.core.dtensor.layout import grid_of

from .region import Region
from .styles import ParallelStyle


def _matches(module: nn.Module, parts: list[str]) -> Iterator[nn.Module]:
    if not parts:
        yield module
        return
    for name, child in own_modules(module).items():
        if child is not None and fnmatch.fnmatchcase(name, parts[0]):
            yield from _matches(child, parts[1:])


def parallelize_module(
    module: nn.Module,
    device_mesh: DeviceMesh | None = None,
    parallelize_plan: ParallelStyle | Mapping[str, ParallelStyle] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> nn.Module:
    """Shard `module` in place. The plan is one style, or styles by name: `"layers.*.up"`."""
    mesh = device_mesh or grid_of(None).mesh
    if len(grid_of(mesh).sizes) != 1:
        raise ValueError(
            f"parallelize_module needs a 1-D mesh, not one of shape {tuple(mesh.shape)}; "
            'pass the tensor-parallel axis, as in mesh["tp"]'
        )
    if parallelize_plan is None:
        warnings.warn("parallelize_module got no plan, so it does nothing", stacklevel=2)
        return module
    plan = parallelize_plan if isinstance(parallelize_plan, Mapping) else {"": parallelize_plan}
    work = {}
    for path, style in plan.items():
        if not isinstance(style, ParallelStyle):
            raise TypeError(
                f"parallelize_module: the plan for {path!r} is {style!r}, not a style such as "
                "ColwiseParallel()"
            )
        style = copy.copy(style)
        style.src_data_rank = src_data_rank
        found = list(_matches(module, path.split(".") if path else []))
        if not found:
            warnings.warn(f"parallelize_module: no submodule matches {path!r}", stacklevel=2)
        for child in found:
            style.check(child, path)
            work[child, type(style)] = style
    region = Region.of(mesh)
    # Whether an earlier model's region is still alive can differ between ranks.
    region.uneven_dims.clear()
    for (child, _), style in work.items():
        style._apply(child, mesh)
    # A weight tied to a module outside the plan stays tied.
    for child in module.modules():
        for name, parameter in own_parameters(child).items():
            if parameter is not None:
                own_parameters(child)[name] = region.sharded.get(parameter, parameter)
    return module
