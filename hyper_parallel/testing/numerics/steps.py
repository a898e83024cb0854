"""Remember how each parameter's training began, and how far it went.

Judging a value after optimizer steps takes what nothing else keeps: where it started, which
elements of its first gradient were only noise, and the sum of the learning rates. A hook records
these. It never waits for a device, and keeps neither parameters nor optimizers alive.
"""

import gc
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from hyper_parallel.testing import _torch
from hyper_parallel.testing.numerics.tensors import local

# Of each parameter group, the smallest parameters first.
MOST_COPIED_ELEMENTS = 2**23


@dataclass
class Travel:
    """The steps of one parameter group.

    `family` is "sgd", "muon", or "adam" for any that normalises its update element by element.
    """

    family: str
    matches_adam: bool
    # One for each step. Reading a tensor during the step would make the host wait for the device.
    rates: list[float | torch.Tensor]

    @property
    def total(self) -> float:
        return sum(map(float, self.rates))


class History(NamedTuple):
    """`start` and `gradient` are host copies from before the first step, where there are any."""

    travel: Travel
    start: torch.Tensor | None = None
    gradient: torch.Tensor | None = None


_by_optimizer = WeakIdKeyDictionary()
# By storage, then by parameter: `swap_tensors` refuses a tensor that has a weak reference.
_by_storage = WeakIdKeyDictionary()


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    try:
        return None if nn.parameter.is_lazy(tensor) else tensor.untyped_storage()
    except RuntimeError:  # Sparse tensors have none, nor do those inside `torch.func` transforms.
        return None


def history_of(parameter: torch.Tensor) -> History | None:
    storage = _storage(parameter)
    return None if storage is None else _by_storage.get(storage, {}).get(id(parameter))


def _copy(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None or type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.is_meta:
        return None
    # Sharding frees the storage of a gathered parameter, and reading that would crash.
    if (storage := _storage(tensor)) is not None and not storage.nbytes():
        return None
    with _torch.no_dispatch(), _torch.without_torch_function():
        return tensor.to("cpu", copy=True, non_blocking=True)


@torch.no_grad()
def _begin(optimizer: Optimizer, group: dict[str, Any], late: bool) -> Travel:
    if "ns_steps" in group or ("muon" in type(optimizer).__name__.lower() and "betas" not in group):
        family = "muon"
    else:
        family = "adam" if group.keys() & {"eps", "betas", "etas"} else "sgd"
    parameters = sorted((p for p in group["params"] if _storage(p) is not None), key=torch.numel)
    earlier = max((h.travel.rates for h in map(history_of, parameters) if h), key=len, default=[])
    travel = Travel(family, group.get("adjust_lr_fn") == "match_rms_adamw", list(earlier))
    room = MOST_COPIED_ELEMENTS
    for parameter in parameters:
        room -= parameter.numel()
        history = History(travel)
        if known := history_of(parameter):
            history = known._replace(travel=travel)
        elif room >= 0 and not late:
            gradient = None if parameter.grad is None else local(parameter.grad)
            history = History(travel, _copy(parameter), _copy(gradient))
        elif room >= 0 and "exp_avg_sq" in optimizer.state.get(parameter, ()):
            squares = _copy(optimizer.state[parameter]["exp_avg_sq"])
            history = History(travel, gradient=None if squares is None else squares.sqrt())
        _by_storage.setdefault(parameter.untyped_storage(), {})[id(parameter)] = history
    return travel


def _add_steps(optimizer: Optimizer, count: int, late: bool) -> None:
    travels = _by_optimizer.setdefault(optimizer, [])
    travels += [_begin(optimizer, group, late) for group in optimizer.param_groups[len(travels) :]]
    for travel, group in zip(travels, optimizer.param_groups, strict=False):
        rate = group.get("lr")
        travel.rates += [rate if isinstance(rate, int | float | torch.Tensor) else 0.0] * count


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _add_steps(optimizer, 1, late=False)


def adopt(optimizer: Optimizer) -> None:
    """Estimate the steps of an optimizer that the hook never saw."""
    if optimizer not in _by_optimizer and optimizer.state:
        count = max(int(state.get("step", 1)) for state in optimizer.state.values())
        _add_steps(optimizer, count, late=True)


def _adopt_all() -> None:
    """The checks may be imported only after training."""
    for found in gc.get_objects():
        if issubclass(type(found), Optimizer) and "state" in vars(found):
            adopt(found)


register_optimizer_step_pre_hook(_before_step)
_adopt_all()
