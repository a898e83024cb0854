"""The methods that `fully_shard` adds to a module."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from torch import nn

from hyper_parallel.core import _torch
from hyper_parallel.core.fully_shard.hsdp_scheduler import HSDPScheduler
from hyper_parallel.core.fully_shard.unit import State, Unit


class UnshardHandle:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    def wait(self) -> None:
        """Give the module its whole parameters, unless they were used or freed since."""
        if self._unit.state is State.GATHERING:
            self._unit.unshard()
            self._unit.prepare_forward()


class HSDPModule(nn.Module):
    """A sharded module's class is a subclass of this and of the class that it had."""

    _hsdp_unit: Unit
    _hsdp_scheduler: HSDPScheduler
    _unsharded_class: type[nn.Module]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Slicing a Sequential calls its class; the slice is an ordinary module.
        return cls._unsharded_class(*args, **kwargs)

    @_torch.passed_over_by_dynamo
    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        # Not `__call__`, which a layer that checkpoints `super().__call__` would go around.
        return _run_or_unwind(self, super()._call_impl, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "a sharded module cannot be copied or pickled; copy it before fully_shard, or use "
            "full_state_dict or torch.distributed.checkpoint"
        )

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gather this unit's parameters, and not those of the units below it."""
        self._hsdp_unit.prefetch_for_forward()
        handle = UnshardHandle(self._hsdp_unit)
        if async_op:
            return handle
        handle.wait()
        return None

    def reshard(self) -> None:
        """Free this unit's gathered parameters, and not those of the units below it."""
        self._hsdp_unit.reshard()

    def set_requires_gradient_sync(
        self,
        requires_grad_sync: bool | None = None,
        *,
        recurse: bool = True,
        requires_gradient_sync: bool | None = None,
    ) -> None:
        """Whether backward reduces gradients; if not, they add up, whole, on each rank.

        `requires_gradient_sync` is torch's name for the first argument.
        """
        value: Any = requires_gradient_sync if requires_grad_sync is None else requires_grad_sync
        for unit in self._units_to_set(recurse, requires_grad_sync=value):
            unit.requires_gradient_sync = unit.requires_all_reduce = value
            unit.note_accumulation()

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """Whether HSDP all-reduces after its reduce-scatter; if not, the shards add up."""
        for unit in self._units_to_set(recurse, requires_all_reduce=requires_all_reduce):
            unit.requires_all_reduce = requires_all_reduce

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Whether to free the whole parameters after forward, and gather them again in backward."""
        for unit in self._units_to_set(recurse, reshard_after_forward=reshard_after_forward):
            unit.reshard_after_forward = reshard_after_forward
            unit.reshard_group = None

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, recurse: bool = True
    ) -> None:
        """Whether to free the whole parameters after backward, or keep them for a next forward."""
        for unit in self._units_to_set(recurse, reshard_after_backward=reshard_after_backward):
            unit.reshard_after_backward = reshard_after_backward

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Whether backward ends by waiting for the reductions. Read `.grad` only after one does."""
        _check_bools(is_last_backward=is_last_backward)
        self._hsdp_scheduler.is_last_backward = is_last_backward

    def set_modules_to_forward_prefetch(self, modules: Iterable["HSDPModule"]) -> None:
        """Start gathering `modules` when this module's forward begins."""
        self._hsdp_unit.forward_prefetch = _units_to_prefetch(modules)

    def set_modules_to_backward_prefetch(self, modules: Iterable["HSDPModule"]) -> None:
        """Start gathering `modules`, and not the next unit, when this module's backward begins."""
        self._hsdp_unit.backward_prefetch = _units_to_prefetch(modules)

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divide this unit's summed gradients by `factor`, and not by the mesh's size."""
        is_number = isinstance(factor, int | float) and not isinstance(factor, bool)
        if not (is_number and 0 < factor < math.inf):
            raise ValueError(f"factor must be a positive, finite number, got {factor!r}")
        self._hsdp_unit.divide_factor = float(factor)

    def _units_to_set(self, recurse: bool, **values: bool) -> list[Unit]:
        _check_bools(**values, recurse=recurse)
        return units_below([self]) if recurse else [self._hsdp_unit]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also forgets gradients that were accumulated and not yet reduced."""
        for unit in units_below([self]):
            unit.drop_gradients()
            if unit.state is State.UNSHARDED:  # The shards are not among `parameters()` now.
                nn.ParameterList(param.sharded for param in unit.params).zero_grad(set_to_none)
        super().zero_grad(set_to_none)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._hsdp_unit.reshard()
        super()._apply(*args, **kwargs)
        for param in self._hsdp_unit.params:
            param.settle()
        return self


FSDPModule = HSDPModule  # Torch's name.


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Make a method run as `module(...)` does. A module that is not sharded is left alone."""
    if not isinstance(module, HSDPModule):
        return
    method = getattr(module, method_name, None)
    if not callable(method) or isinstance(method, nn.Module):
        raise ValueError(f"{type(module).__name__} does not have a method {method_name}")

    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _before_forward(module, args, kwargs)
        return _after_forward(module, args, method(*args, **kwargs))

    as_forward = functools.partial(_run_or_unwind, module, run)
    setattr(module, method_name, functools.update_wrapper(as_forward, method))


@_torch.passed_over_by_dynamo
def _run_or_unwind(module: HSDPModule, run: Callable, /, *args: Any, **kwargs: Any) -> Any:
    depth = len(module._hsdp_scheduler.calls)
    try:
        return run(*args, **kwargs)
    except BaseException:
        module._hsdp_scheduler.unwind(depth)
        raise


def attach(module: nn.Module, unit: Unit, scheduler: HSDPScheduler) -> None:
    """Make `module` an `HSDPModule` whose forward runs on `unit`'s gathered parameters."""
    original: type = type(module)
    module.__class__ = _sharded_class(original)
    vars(module).update(_hsdp_unit=unit, _hsdp_scheduler=scheduler)
    _torch.wrap_compiled_call(module, lambda run: functools.partial(_run_or_unwind, module, run))
    module.register_forward_pre_hook(_before_forward, prepend=True, with_kwargs=True)
    module.register_forward_hook(_after_forward)


@_torch.hidden_from_dynamo
def _before_forward(module: HSDPModule, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    return module._hsdp_scheduler.enter(module._hsdp_unit, module, args, kwargs)


@_torch.hidden_from_dynamo
def _after_forward(module: HSDPModule, args: tuple, output: Any) -> Any:
    return module._hsdp_scheduler.leave(output)


@functools.cache
def _sharded_class(original: type) -> type[HSDPModule]:
    # Under the same name, by which libraries such as transformers look a model up.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    bases = (HSDPModule,) if original is nn.Module else (HSDPModule, original)
    return type(original.__name__, bases, {**names, "_unsharded_class": original})


def sharded_modules(roots: Iterable[nn.Module]) -> Iterator[HSDPModule]:
    return (module for root in roots for module in root.modules() if isinstance(module, HSDPModule))


def units_below(roots: Iterable[nn.Module]) -> list[Unit]:
    return list(dict.fromkeys(module._hsdp_unit for module in sharded_modules(roots)))


def _units_to_prefetch(modules: Iterable[HSDPModule]) -> list[Unit]:
    units = []
    for module in modules if isinstance(modules, Iterable) else [None]:
        if not isinstance(module, HSDPModule):
            raise ValueError(
                f"modules must be a list of modules that fully_shard returned, got {modules!r}"
            )
        units.append(module._hsdp_unit)
    return units


def _check_bools(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be bool, got {value!r}")
