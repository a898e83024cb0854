"""`DTensor.__torch_dispatch__`: find the operator's plan, or make it, and run it."""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hyper_parallel.core._torch import OpOverload, is_composite, no_torch_function

from . import foreach
from .dtensor import DTensor
from .plan import Plan
from .rules.pointwise import elementwise
from .schema import Operator, describe, unwrap
from .signature import Rule, Signature, rules
from .special import special

Handler = Callable[[Sequence[Any], dict[str, Any]], Any]

_MAX_PLANS = 16384
plans: dict[tuple, Any] = {}
# From `register_sharding`. They win over everything built in.
user_rules: dict[OpOverload, Rule] = {}
_handlers: dict[int, Handler] = {}


class _Trace(threading.local):
    """While `plans` is a list, each operator adds the plan that it ran, or `None`."""

    plans: list[Plan | None] | None = None


trace = _Trace()


class ReplicatedFallbackWarning(UserWarning):
    """An operator has no sharding rule, so its inputs were gathered."""


def remember(key: tuple, plan: Any) -> None:
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[key] = plan


def forget_plans() -> None:
    plans.clear()
    _handlers.clear()


def _find_rule(operator: Operator) -> Rule | None:
    if operator.name in rules:
        return rules[operator.name]
    tags = operator.op.tags
    if torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags:
        return elementwise
    return None


@functools.cache
def _warn_once(name: str) -> None:
    warnings.warn(
        f"{name} has no sharding rule, so every rank gathers its inputs and computes all of it; "
        "register_sharding can add one",
        ReplicatedFallbackWarning,
        stacklevel=1,
    )


def _make_plan(operator: Operator, rule: Rule | None, args: Sequence[Any], kwargs: dict) -> Any:
    grid, call = describe(str(operator.op), args, kwargs, operator.bind, operator.outputs)
    call.name, call.in_place = operator.name, operator.in_place
    signature = rule(call) if rule else None
    if not (signature is None or isinstance(signature, Signature)):
        return signature
    plan = Plan(operator, grid, call, signature)
    if rule is None and any(call.tensors[index].layout.cuts for index in plan.moves):
        _warn_once(str(operator.op))
    return plan


def _planned(operator: Operator, rule: Rule | None) -> Handler:
    by_value = rule is not elementwise

    def handler(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        parts: list = [operator]
        shards = unwrap(args, parts, by_value)
        shard_kwargs = {}
        if kwargs:
            parts += kwargs
            shard_kwargs = dict(zip(kwargs, unwrap(kwargs.values(), parts, by_value), strict=True))
        key = tuple(parts)
        plan = plans.get(key)
        if plan is None:
            plan = _make_plan(operator, rule, args, kwargs)
            remember(key, plan)
        is_plan = type(plan) is Plan
        if trace.plans is not None:
            trace.plans.append(plan if is_plan else None)
        if is_plan:
            return plan.run(args, kwargs, shards, shard_kwargs)
        with no_torch_function():
            return plan(*args, **kwargs)

    return handler


def _unplanned(function: Callable) -> Handler:
    def handler(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if trace.plans is not None:
            trace.plans.append(None)
        with no_torch_function():
            return function(*args, **kwargs)

    return handler


def _viewing(handler: Handler) -> Handler:
    """Even under inference_mode, a view of an ordinary tensor must be an ordinary tensor."""

    def view(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not torch.is_inference_mode_enabled() or args[0].is_inference():
            return handler(args, kwargs)
        with torch.inference_mode(False), torch.no_grad():
            return handler(args, kwargs)

    return view


def _make_handler(op: OpOverload) -> Handler:
    operator = Operator(op)
    if op in user_rules:
        handler = _planned(operator, user_rules[op])
    elif function := special(operator):
        handler = _unplanned(function)
    elif foreach.is_foreach(operator.name):
        one_by_one = _planned(operator, elementwise)
        handler = _unplanned(functools.partial(foreach.call_operator, operator, one_by_one))
    elif is_composite(op):
        # Autograd expands these before they get here, except under inference_mode.
        return _unplanned(op.decompose)
    else:
        handler = _planned(operator, _find_rule(operator))
    return _viewing(handler) if operator.is_view else handler


def _dispatch(
    cls: type, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict | None = None
) -> Any:
    handler = _handlers.get(id(op))
    if handler is None:
        handler = _handlers[id(op)] = _make_handler(op)
    return handler(args, kwargs or {})


DTensor.__torch_dispatch__ = classmethod(_dispatch)  # type: ignore[assignment]
