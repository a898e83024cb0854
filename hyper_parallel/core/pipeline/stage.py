"""One stage: its layers, its place in the pipeline, and its ranks."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core.pipeline.layers import Keywords, Layers

CONTAINERS = (nn.ModuleList, nn.ModuleDict)


class PipelineStage:
    """A module, or several that run back to back, as stage `stage_index` of `num_stages`.

    `device` is where activations arrive; by default, where the parameters are. `mesh` is where
    DTensor activations arrive; by default, a mesh that the parameters are on. Shapes are
    inferred, so torch's `input_args` and `output_args` are accepted and not needed.
    """

    def __init__(
        self,
        submodule: nn.Module | Iterable[nn.Module],
        stage_index: int,
        num_stages: int,
        device: torch.device | str | int | None = None,
        group: dist.ProcessGroup | None = None,
        *,
        mesh: DeviceMesh | None = None,
        input_args: Any = None,
        output_args: Any = None,
    ) -> None:
        if not (isinstance(stage_index, int) and isinstance(num_stages, int)):
            raise TypeError(
                f"stage_index and num_stages must be integers, not {stage_index!r} and "
                f"{num_stages!r}"
            )
        if not 0 <= stage_index < num_stages:
            raise ValueError(
                f"stage_index={stage_index} is outside 0 to num_stages - 1 = {num_stages - 1}"
            )
        self.stage_index, self.num_stages = stage_index, num_stages
        self.is_first, self.is_last = stage_index == 0, stage_index == num_stages - 1

        is_single = isinstance(submodule, nn.Module) and type(submodule) not in CONTAINERS
        self.layers = _as_layers([submodule] if is_single else submodule, stage_index)
        self.inner_depth = len(self.layers)
        self.submod = next(iter(self.layers.values())) if is_single else Layers(self.layers)
        self.keywords = Keywords(self.submod)

        self.device = None if device is None else torch.device(device)
        self.mesh = mesh
        self.group = dist.group.WORLD if group is None else group
        if self.group is None:
            self.group_rank, self.group_size = 0, 1
        elif isinstance(self.group, dist.ProcessGroup):
            self.group_rank, self.group_size = self.group.rank(), self.group.size()
        else:
            raise ValueError(
                f"group must be a process group that holds this rank, such as "
                f"mesh.get_group('pp'), not {group!r}"
            )

    def parameters(self) -> Iterable[nn.Parameter]:
        return self.submod.parameters()

    def named_parameters(self) -> Iterable[tuple[str, nn.Parameter]]:
        return self.submod.named_parameters()

    def state_dict(self, **options: Any) -> dict[str, Any]:
        return self.submod.state_dict(**options)

    def load_state_dict(self, state_dict: dict[str, Any], **options: Any) -> Any:
        return self.submod.load_state_dict(state_dict, **options)


def _as_layers(modules: Any, stage_index: int) -> dict[str, nn.Module]:
    """The modules, under names that no other stage uses."""
    if isinstance(modules, nn.ModuleDict):
        modules = modules.values()
    layers = list(modules) if isinstance(modules, Iterable) else [modules]
    for layer in layers:
        if not isinstance(layer, nn.Module):
            raise TypeError(
                f"submodule must be an nn.Module or a list of them, but has a "
                f"{type(layer).__name__}"
            )
    if not layers:
        raise ValueError(f"stage {stage_index} has no modules: submodule is empty")
    return {f"stage{stage_index}.{position}": layer for position, layer in enumerate(layers)}
