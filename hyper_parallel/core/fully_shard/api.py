"""`fully_shard`: decide which parameters form the unit, check them all, and then shard them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core import _torch
from hyper_parallel.core.dtensor.placements import Shard
from hyper_parallel.core.fully_shard.hsdp_param import SHARDED_AS, HSDPParam, Site
from hyper_parallel.core.fully_shard.hsdp_scheduler import HSDPScheduler
from hyper_parallel.core.fully_shard.mesh import DataParallelMesh
from hyper_parallel.core.fully_shard.module import HSDPModule as HSDPModule
from hyper_parallel.core.fully_shard.module import attach, sharded_modules, units_below
from hyper_parallel.core.fully_shard.policies import MixedPrecisionPolicy, OffloadPolicy
from hyper_parallel.core.fully_shard.state_dict import register_state_dict_hooks
from hyper_parallel.core.fully_shard.unit import Unit


def fully_shard(
    module: nn.Module | list[nn.Module],
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Shard | None] | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008  (frozen)
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: Iterable[nn.Parameter] | None = None,
) -> Any:
    """Shard, as one unit, the parameters of `module` that no earlier call took; return `module`.

    Call it on the layers first and on the root last. A 2-D `mesh` is (replicate, shard).
    `reshard_after_forward=None` means true except at the root; an int is the number of ranks over
    which to keep the parameters sharded between forward and backward.
    """
    roots = _check_modules(module)
    for name, policy, kind in [
        ("mp_policy", mp_policy, MixedPrecisionPolicy),
        ("offload_policy", offload_policy, OffloadPolicy),
    ]:
        if not isinstance(policy, kind):
            raise ValueError(f"{name} must be hyper_parallel's {kind.__name__}, got {policy!r}")
    dp_mesh = DataParallelMesh(mesh)
    reshard_size = _check_reshard_size(reshard_after_forward, dp_mesh.shard.size)
    ignored = _check_ignored(ignored_params)
    members = dict(_own_modules(roots))
    inner_units = units_below(roots)
    for inner in inner_units:
        if inner.mesh.device != dp_mesh.device:
            raise ValueError(f"a submodule is sharded on {inner.mesh.device}, not {dp_mesh.device}")
        inner.reshard()
    params = []
    for name, param, sites in _own_parameters(members, ignored):
        placement = shard_placement_fn(param) if shard_placement_fn else None
        try:
            params.append(
                HSDPParam(name, param, sites, placement, dp_mesh, mp_policy, offload_policy)
            )
        except ValueError as error:
            raise ValueError(f"cannot shard parameter '{name}': {error}") from None

    # Nothing above has changed the model, so a refused call can be corrected and repeated.
    scheduler = HSDPScheduler(dp_mesh.device)
    unit = Unit(roots, params, dp_mesh, mp_policy, scheduler.streams)
    if reshard_size is not None:
        unit.reshard_after_forward = reshard_size > 1 or reshard_after_forward is True
        if 1 < reshard_size < dp_mesh.shard.size:
            unit.reshard_group = dp_mesh.subgroup(reshard_size)
    for hsdp_param in params:
        hsdp_param.shard()
    for member in members:
        for buffer in member.buffers(recurse=False):
            if not buffer.is_meta and buffer.device != dp_mesh.device:
                buffer.data = buffer.to(dp_mesh.device)
    for inner in inner_units:
        inner.is_root, inner.streams = False, scheduler.streams
        for member in inner.modules:
            vars(member)["_hsdp_scheduler"] = scheduler
    scheduler.units = [unit, *inner_units]
    for root in roots:
        attach(root, unit, scheduler)
    register_state_dict_hooks(unit)
    return module


def _check_modules(module: Any) -> list[nn.Module]:
    """The unit's modules, without those that are inside another of them."""
    modules = list(module) if isinstance(module, list | tuple) else [module]
    if not modules or not all(isinstance(member, nn.Module) for member in modules):
        raise ValueError(f"fully_shard takes a module or a list of modules, got {module!r}")
    for member in modules:
        kind = type(member).__name__
        if isinstance(member, HSDPModule):
            names = "".join(f" ('{param.name}', ...)" for param in member._hsdp_unit.params[:1])
            raise ValueError(f"this {kind} and its parameters{names} are already sharded")
        if type(member).forward is nn.Module.forward and "forward" not in vars(member):
            raise ValueError(
                f"a {kind} has no forward in which to gather its parameters; "
                "shard its members, or pass them as a list"
            )
    inside = {inner for member in modules for inner in member.modules() if inner is not member}
    return [member for member in dict.fromkeys(modules) if member not in inside]


def _check_reshard_size(value: Any, shards: int) -> int | None:
    """Over how many ranks the parameters are sharded between forward and backward."""
    if value is None or isinstance(value, bool):
        return {None: None, True: shards, False: 1}[value]
    if not isinstance(value, int) or value < 1 or shards % value:
        raise ValueError(
            f"reshard_after_forward must be None, a bool or a divisor of {shards}, got {value!r}"
        )
    return value


def _check_ignored(ignored_params: Iterable[nn.Parameter] | None) -> set[int]:
    params = [ignored_params] if isinstance(ignored_params, Tensor) else list(ignored_params or ())
    for param in params:
        if not isinstance(param, Tensor):
            raise ValueError(f"ignored_params must hold parameters, got {param!r}")
    return set(map(id, params))


def _own_modules(roots: list[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    """With its prefix, each module that is not inside an earlier unit."""
    seen: set[nn.Module] = set(sharded_modules(roots))
    for index, root in enumerate(roots):
        for name, member in root.named_modules(seen, str(index) if len(roots) > 1 else ""):
            yield member, name and f"{name}."


def _own_parameters(
    members: dict[nn.Module, str], ignored: set[int]
) -> list[tuple[str, nn.Parameter, list[Site]]]:
    found: dict[int, tuple[str, nn.Parameter, list[Site]]] = {}
    for member, prefix in members.items():
        for attribute, param in _torch.own_parameters(member).items():
            if param is None or id(param) in ignored:
                continue
            name = prefix + attribute
            if taken := getattr(param, SHARDED_AS, None):
                raise ValueError(
                    f"parameter '{name}' is already sharded, as '{taken}' of another "
                    "unit. Shard inner modules before outer ones, and modules that share a "
                    "weight together, as in fully_shard([embedding, head])"
                )
            found.setdefault(id(param), (name, param, []))[2].append(Site(member, attribute))
    return list(found.values())
