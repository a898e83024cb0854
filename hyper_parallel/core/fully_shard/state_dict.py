"""Weights going out of a sharded model and into it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from hyper_parallel.core import _torch
from hyper_parallel.core.dtensor.dtensor import DTensor
from hyper_parallel.core.fully_shard.unit import Unit
from hyper_parallel.core.whole_state import shard_like, whole


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """On every rank, a CPU copy of the state dict that the unsharded model would have.

    Tensors are gathered one at a time, and tied ones stay tied.
    """
    state = model.state_dict(keep_vars=True)
    copies: dict[int, tuple[Tensor, Tensor]] = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            if value.is_meta:
                raise RuntimeError(f"'{key}' is on the meta device, and has no values to gather")
            if id(value) not in copies:
                copies[id(value)] = value, whole(value).to("cpu", copy=True)
            state[key] = copies[id(value)][1]
    return state


def load_full_state_dict(
    model: nn.Module, state_dict: Mapping[str, Any], strict: bool = True
) -> Any:
    """Load whole weights, which every rank passes; each keeps its shards, with no communication.

    Nothing is loaded if a key or shape is wrong. Parameters on the meta device are materialised.
    """
    current = model.state_dict(keep_vars=True)
    problems = []
    if strict:
        problems += [f"'{key}' is missing" for key in current if key not in state_dict]
        problems += [f"'{key}' is unexpected" for key in state_dict if key not in current]
    shards = type(current)(state_dict)
    vars(shards).update(getattr(state_dict, "__dict__", {}))  # The modules' versions.
    assign = any(isinstance(target, Tensor) and target.is_meta for target in current.values())
    meshes = [value.device_mesh for value in current.values() if isinstance(value, DTensor)]
    for key, value in state_dict.items():
        target = current.get(key)
        if not isinstance(target, Tensor):
            continue
        if not isinstance(value, Tensor) or value.shape != target.shape:
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            problems.append(f"'{key}' must have shape {list(target.shape)}, got {found}")
            continue
        shards[key] = shard_like(target, value)
        if assign:
            home = meshes[0].device_type if meshes else "cpu"
            device = home if target.is_meta else target.device
            shards[key] = shards[key].to(device, target.dtype, copy=True)
    if problems:
        raise RuntimeError("load_full_state_dict loaded nothing: " + "; ".join(problems))
    return model.load_state_dict(shards, strict=strict, assign=assign)


def register_state_dict_hooks(unit: Unit) -> None:
    """A state dict holds shards, even a submodule's, and even while the unit is gathered."""
    owners = [site.module for param in unit.params for site in param.sites]
    for module in dict.fromkeys(owners):
        module.register_state_dict_pre_hook(partial(_before_save, unit))
        module.register_load_state_dict_pre_hook(partial(_before_load, unit))
    for module in unit.modules:
        module.register_load_state_dict_post_hook(partial(_after_load, unit))


def _before_save(unit: Unit, *_: Any) -> None:
    unit.reshard()


def _before_load(unit: Unit, module: nn.Module, state: dict, prefix: str, *_: Any) -> None:
    unit.reshard()
    for name, param in _torch.own_parameters(module).items():
        if prefix + name in state:
            state[prefix + name] = shard_like(param, state[prefix + name])


def _after_load(unit: Unit, *_: Any) -> None:
    for param in unit.params:
        param.settle()
