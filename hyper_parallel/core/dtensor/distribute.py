"""Making DTensors from whole tensors, modules and functions of local shards."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core._torch import tree_flatten, tree_unflatten

from . import collectives
from .dtensor import DTensor, Placements, wrap
from .layout import Layout, grid_of
from .placements import InnerShard, Placement, Shard, without_partial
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
        for name, tensor in [*child._parameters.items(), *child._buffers.items()]:
            if tensor is None or isinstance(tensor, DTensor):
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


def _one_each(what: str, given: Sequence | None, values: list) -> Sequence:
    if given is None:
        return [None] * len(values)
    if len(given) != len(values):
        raise ValueError(
            f"local_map: {what} has {len(given)} entries for {len(values)} values; give one "
            "sequence of placements for each, and None for what is not a tensor"
        )
    return given


def local_map(
    func: Callable | None = None,
    out_placements: Any = None,
    in_placements: Sequence[Placements | None] | None = None,
    in_grad_placements: Sequence[Placements | None] | None = None,
    device_mesh: DeviceMesh | None = None,
    *,
    redistribute_inputs: bool = False,
) -> Callable:
    """Make a function of local shards take and return DTensors."""
    if func is None:
        return lambda func: local_map(
            func,
            out_placements,
            in_placements,
            in_grad_placements,
            device_mesh,
            redistribute_inputs=redistribute_inputs,
        )
    if out_placements and isinstance(out_placements[0], Placement):
        out_placements = (out_placements,)

    def unwrap(index: int, value: Any, wanted: Any, grad_placements: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        if wanted is not None:
            wanted = Layout.of(
                value.device_mesh, wanted, value.shape, caller="local_map"
            ).placements
        if wanted not in (None, value.placements):
            if not redistribute_inputs:
                raise ValueError(
                    f"local_map: input {index} is {value.placements}, not {wanted}; "
                    "redistribute it, or pass redistribute_inputs=True"
                )
            value = value.redistribute(placements=wanted)
        return value.to_local(grad_placements=grad_placements)

    @functools.wraps(func)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        values, structure = tree_flatten(args)
        inputs = [value for value in values if isinstance(value, DTensor)]
        if not inputs:
            return func(*args, **kwargs)
        wanted = _one_each("in_placements", in_placements, values)
        gradients = _one_each("in_grad_placements", in_grad_placements, values)
        shards = list(map(unwrap, range(len(values)), values, wanted, gradients))
        outputs, structure = tree_flatten(func(*tree_unflatten(shards, structure), **kwargs))
        mesh = device_mesh or inputs[0].device_mesh
        # Even inputs are taken to give even outputs; otherwise the ranks exchange their sizes.
        uneven = any(
            size
            % Layout.of(value.device_mesh, placements or value.placements, value.shape).shard_count(
                dim
            )
            for value, placements in zip(values, wanted, strict=True)
            if isinstance(value, DTensor)
            for dim, size in enumerate(value.shape)
        )
        for index, placements in enumerate(_one_each("out_placements", out_placements, outputs)):
            if isinstance(outputs[index], Tensor) != (placements is not None):
                raise ValueError(
                    f"local_map: output {index} is a {type(outputs[index]).__name__} with "
                    f"out_placements {placements}; give placements for tensors, None for the rest"
                )
            if placements is not None:
                outputs[index] = DTensor.from_local(
                    outputs[index], mesh, placements, run_check=None if uneven else False
                )
        return tree_unflatten(outputs, structure)

    return mapped
