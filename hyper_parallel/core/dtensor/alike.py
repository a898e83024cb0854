"""What optimizers do: pointwise work, without autograd, on tensors that all lie alike.

That needs no rule and no plan, and it is most of the operators in a training step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core._torch import dispatch_mode_count, in_forward_ad, increment_version

from .dtensor import DTensor, wrap
from .mirror import live_mirrors


def _is_watched() -> Any:
    return torch.is_grad_enabled() or live_mirrors or dispatch_mode_count() or in_forward_ad()


def _method(name: str) -> Callable:
    function, in_place = getattr(Tensor, name), not name.startswith("_") and name.endswith("_")

    def method(self: DTensor, *args: Any, **kwargs: Any) -> Any:
        layout = self._layout
        if not layout.is_plain or _is_watched():
            return function(self, *args, **kwargs)
        alike, shards = True, []
        for value in args:
            if type(value) is DTensor and value._layout is layout:
                value = value._local_tensor
            elif type(value) is not float:
                alike = False
            shards.append(value)
        for value in kwargs.values():
            alike = alike and type(value) is float
        if not alike:
            return function(self, *args, **kwargs)
        local = function(self._local_tensor, *shards, **kwargs)
        if not in_place:
            return wrap(local.contiguous(), layout)
        increment_version((self,))
        return self

    return method


for _name in ("add_", "mul_", "div_", "lerp_", "addcmul_", "addcdiv_", "sqrt", "__truediv__"):
    setattr(DTensor, _name, _method(_name))


def _columns(args: Sequence[Any]) -> tuple[list, list] | None:
    """The layouts of the first list and the local arguments, if every list lies as the first."""
    layouts = [getattr(tensor, "_layout", None) for tensor in args[0]]
    if not all(layout and layout.is_plain for layout in set(layouts)):
        return None
    shards = []
    for arg in args:
        if type(arg) in (list, tuple) and DTensor in map(type, arg):
            if [getattr(tensor, "_layout", None) for tensor in arg] != layouts:
                return None
            arg = [tensor._local_tensor for tensor in arg]
        elif isinstance(arg, DTensor) or (
            type(arg) in (list, tuple) and any(getattr(item, "ndim", 0) for item in arg)
        ):
            return None
        shards.append(arg)
    return layouts, shards


def run_foreach(otherwise: Callable, function: Callable, args: Sequence[Any], kwargs: dict) -> Any:
    usual = not _is_watched() and args and type(args[0]) in (list, tuple)
    found = _columns(args) if usual and DTensor not in map(type, kwargs.values()) else None
    if found is None:
        return otherwise(function, args, kwargs)
    layouts, shards = found
    results = function(*shards, **kwargs)
    if function.__name__.endswith("_"):
        increment_version(args[0])
        return results and args[0]
    return tuple(map(wrap, map(Tensor.contiguous, results), layouts))
