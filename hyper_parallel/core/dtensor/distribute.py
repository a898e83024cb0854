"""Making DTensors from whole tensors, and from the tensors of a module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from . import collectives
from .dtensor import DTensor, Placements, wrap
from .layout import Layout, grid_of
from .placements import InnerShard, Shard, without_partial
from .route import move


def distribute_tensor(
    tensor: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Placements | None = None,
    *,
    src_data_rank: int | None = 0,
) -> DTensor:
    """A new leaf with the values of position `src_data_rank`; with `None`, each rank's own."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"distribute_tensor takes a tensor, not {type(tensor).__name__}")
    layout = Layout.of(device_mesh, placements, tensor.shape, caller="distribute_tensor")
    grid = layout.grid
    if isinstance(tensor, DTensor):
        if (tensor._layout.grid.identity, tensor.placements) != (grid.identity, layout.placements):
            raise ValueError(
                f"distribute_tensor: the tensor is already {tensor.placements} on "
                f"{tensor.device_mesh}; use redistribute to change its placements"
            )
        return tensor
    if not tensor.is_leaf:
        raise RuntimeError(
            "distribute_tensor makes a new leaf, so no gradient would reach this tensor's inputs; "
            "detach() it, or use DTensor.from_local(tensor, mesh).redistribute(mesh, placements)"
        )
    if src_data_rank is not None and not 0 <= src_data_rank < min(grid.sizes):
        raise ValueError(
            f"distribute_tensor: src_data_rank {src_data_rank} is not a position on every axis "
            f"of a mesh of shape {grid.sizes}"
        )
    whole = tensor.detach() if tensor.is_meta else tensor.detach().to(grid.mesh.device_type)
    if src_data_rank is None or whole.is_meta or not whole.numel() or max(grid.sizes) == 1:
        local = layout.cut(whole).clone(memory_format=torch.contiguous_format)
    else:
        local = whole if grid.axes else whole.new_empty(0)
        pairs = zip(grid.axes, layout.placements, strict=False)
        for axis, placement in sorted(pairs, key=lambda pair: isinstance(pair[1], InnerShard)):
            if axis.size > 1 and isinstance(placement, Shard):
                local = collectives.scatter(local, axis, src_data_rank, placement.dim)
            elif axis.size > 1:
                local = collectives.broadcast(local, axis, src_data_rank)
    local = move(local, layout.placed(without_partial(layout.placements)), layout)
    result = wrap(local, layout)
    result.requires_grad = tensor.requires_grad
    return result


def distribute_module(
    module: nn.Module,
    device_mesh: DeviceMesh | None = None,
    partition_fn: Callable[[str, nn.Module, DeviceMesh], None] | None = None,
    input_fn: Callable[[nn.Module, Any, DeviceMesh], Any] | None = None,
    output_fn: Callable[[nn.Module, Any, DeviceMesh], Any] | None = None,
) -> nn.Module:
    """Let `partition_fn` shard what it will of each submodule, and replicate all the rest."""
    mesh = grid_of(device_mesh).mesh
    if partition_fn is not None:
        for name, child in module.named_modules():
            partition_fn(name, child, mesh)
    replicas: dict[Tensor, Tensor] = {}
    for child in module.modules():
        own: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
        for name, tensor in [*child.named_parameters(**own), *child.named_buffers(**own)]:
            if isinstance(tensor, DTensor):
                continue
            if tensor not in replicas:
                replica = replicas[tensor] = distribute_tensor(tensor, mesh)
                if isinstance(tensor, nn.Parameter):
                    replicas[tensor] = nn.Parameter(replica, tensor.requires_grad)
            setattr(child, name, replicas[tensor])
    if input_fn is not None:
        module.register_forward_pre_hook(lambda child, args: input_fn(child, args, mesh))
    if output_fn is not None:
        module.register_forward_hook(lambda child, _, output: output_fn(child, output, mesh))
    return module
