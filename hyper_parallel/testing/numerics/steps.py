"""How far optimizers have moved each parameter.

Adam and Muon normalise their updates, so they turn rounding noise into differences as large as
the learning rate. Judging those takes the sum of the rates so far, which no optimizer keeps,
and by the time of a check the optimizer itself may be gone. So a hook adds the rates up. It
never waits for a device, and keeps neither parameters nor optimizers alive.
"""

import gc
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from hyper_parallel.testing import _torch

_SAMPLED_MATRICES = 4
_SAMPLED_SIDE = 16


@dataclass
class Travel:
    """The steps of one parameter group. `family` is "adam", "muon" or "sgd"."""

    family: str
    optimizer: "weakref.ref[Optimizer]"
    matches_adam: bool
    rate_sum: float
    steps: int
    # Reading a tensor during the step would make the host wait for the device.
    tensor_rates: list[torch.Tensor] = field(default_factory=list)
    # Corners of the first step's gradients, which still show autocast after `zero_grad`.
    samples: list[torch.Tensor] = field(default_factory=list)

    @property
    def total(self) -> float:
        return self.rate_sum + sum(map(float, self.tensor_rates))


_by_optimizer = WeakIdKeyDictionary()
# By storage, then by parameter: `swap_tensors` refuses a tensor that has a weak reference.
_by_storage = WeakIdKeyDictionary()


def _sample_gradients(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    plain = [p.grad for p in parameters if type(p.grad) is torch.Tensor]
    matrices = [g for g in plain if g.dim() > 1 and g.layout == torch.strided and not g.is_meta]
    with _torch.no_dispatch(), torch.no_grad():
        corners = (g[(slice(_SAMPLED_SIDE),) * g.dim()] for g in matrices[-_SAMPLED_MATRICES:])
        return [corner.clone() for corner in corners]


def _start(optimizer: Optimizer, group: dict[str, Any]) -> Travel:
    if "ns_steps" in group or "muon" in type(optimizer).__name__.lower():
        family = "muon"
    else:
        family = "adam" if group.keys() & {"eps", "betas", "etas"} else "sgd"
    earlier = [(t.rate_sum, t.steps) for t in map(travel_of, group["params"]) if t]
    matches_adam = group.get("adjust_lr_fn") == "match_rms_adamw"
    travel = Travel(family, weakref.ref(optimizer), matches_adam, *max(earlier, default=(0.0, 0)))
    travel.samples = _sample_gradients(group["params"])
    for parameter in group["params"]:
        if parameter.layout == torch.strided:
            _by_storage.setdefault(parameter.untyped_storage(), {})[id(parameter)] = travel
    return travel


def _add_steps(optimizer: Optimizer, count: int) -> None:
    travels = _by_optimizer.setdefault(optimizer, [])
    travels += [_start(optimizer, group) for group in optimizer.param_groups[len(travels) :]]
    for travel, group in zip(travels, optimizer.param_groups, strict=False):
        travel.steps += count
        rate = group.get("lr")
        if isinstance(rate, torch.Tensor):
            travel.tensor_rates += [rate] * count
        elif isinstance(rate, int | float):
            travel.rate_sum += count * rate


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _add_steps(optimizer, 1)


def adopt(optimizer: Optimizer) -> None:
    """Estimate the steps of an optimizer that the hook never saw."""
    if optimizer not in _by_optimizer and optimizer.state:
        _add_steps(optimizer, max(int(s.get("step", 1)) for s in optimizer.state.values()))


def travel_of(parameter: torch.Tensor) -> Travel | None:
    if parameter.layout != torch.strided:
        return None
    return _by_storage.get(parameter.untyped_storage(), {}).get(id(parameter))


def _adopt_all() -> None:
    """The checks may be imported only after training."""
    for found in gc.get_objects():
        if issubclass(type(found), Optimizer) and "state" in vars(found):
            adopt(found)


register_optimizer_step_post_hook(_after_step)
_adopt_all()
