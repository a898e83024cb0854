"""Where no gradient is needed, a function is called on the shards, skipping the dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import is_grad_enabled

from hyper_parallel.core._torch import (
    any_requires_grad,
    increment_version,
    is_autocast_on,
    is_watched,
)

from .dispatch import plans, remember, trace
from .dtensor import DTensor, wrap
from .mirror import live_mirrors
from .plan import arranged
from .schema import tensors_in, unwrap

Handler = Callable[[Callable, Sequence[Any], dict[str, Any]], Any]


def shortcut(name: str, by_value: bool, otherwise: Handler) -> Handler:
    """The first call with given layouts goes the long way, through `otherwise`.

    It shows whether the function is just the operator `name`, with nothing to move.
    """

    def learn(function: Callable, args: Sequence[Any], kwargs: dict, key: tuple) -> Any:
        outer, trace.plans = trace.plans, []
        try:
            result = otherwise(function, args, kwargs)
        finally:
            [plan, *others], trace.plans = trace.plans or [None], outer
        usable = (
            plan is not None
            and plan.is_direct
            and plan.operator.name == name
            and not (others or plan.operator.is_view or "out" in kwargs)
            and type(result) is DTensor
            and (plan.written or not result.requires_grad)
            and not any(t.ndim for t in tensors_in(args, kwargs) if type(t) is not DTensor)
            and (not plan.written or (result is args[0] and plan.written == [0]))
        )
        remember(key, (result._layout, bool(plan.written)) if plan and usable else None)
        return result

    def handler(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (is_grad_enabled() and any_requires_grad(*args, **kwargs)) or is_watched():
            return otherwise(function, args, kwargs)
        parts: list = [handler, is_autocast_on()]
        shards = unwrap(args, parts, by_value)
        shard_kwargs = kwargs
        if kwargs:
            parts += kwargs
            shard_kwargs = dict(zip(kwargs, unwrap(kwargs.values(), parts, by_value), strict=True))
        key = tuple(parts)
        try:
            known = plans[key]
        except KeyError:
            known = False
        except TypeError:
            known = None
        if known is False:
            return learn(function, args, kwargs, key)
        if known is None or (known[1] and live_mirrors):
            return otherwise(function, args, kwargs)
        layout, in_place = known
        local = function(*shards, **shard_kwargs)
        if in_place:
            increment_version(args[:1])
            return args[0]
        return wrap(arranged(local, layout), layout)

    return handler
