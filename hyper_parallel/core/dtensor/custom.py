"""Users' own sharding rules, and a checker for any rule."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core._torch import OpOverload, OpOverloadPacket, tree_flatten

from .dispatch import forget_plans, user_rules
from .dtensor import DTensor, wrap
from .layout import Layout, grid_of
from .placements import AVG, MAX, REPLICATE, SUM, Placement, Shard, check_placements
from .plan import run_on_meta
from .route import move
from .schema import Operator, map_tensors, tensors_in
from .signature import Call, Option, Signature


def register_sharding(op: Any) -> Callable[[Callable], Callable]:
    """Decorate a function that lists the ways to run `op`, or a list of ops, on one mesh axis.

    It gets the operator's arguments, with each tensor's `shape`, `ndim`, `dtype` and `placements`,
    and returns pairs `(output placements, input placements)`, with `None` for other arguments.
    """
    overloads: list[OpOverload] = []
    for each in op if isinstance(op, (list, tuple)) else [op]:
        if isinstance(each, OpOverloadPacket):
            overloads += [getattr(each, name) for name in each.overloads()]
        elif isinstance(each, OpOverload):
            overloads.append(each)
        else:
            raise TypeError(f"register_sharding takes operators from torch.ops, not {each!r}")

    def register(function: Callable) -> Callable:
        for overload in overloads:
            operator = Operator(overload)
            if not operator.outs:
                user_rules[overload] = functools.partial(_user_rule, function, operator)
        forget_plans()
        return function

    return register


def _user_rule(function: Callable, operator: Operator, call: Call) -> Signature:
    caller, options = f"the sharding rule of {operator.op}", []
    results = tree_flatten(run_on_meta(operator, call))[0]
    for outputs, inputs in function(*call.given[0], **call.given[1]):
        inputs = [placement for placement in inputs if placement is not None]
        if call.outputs <= 1:
            outputs = list(outputs[:1] or [None]) * len(results)
        if len(inputs) != len(call.tensors) or len(outputs) != len(results):
            raise ValueError(
                f"{caller} gave {len(inputs)} input and {len(outputs)} output placements; give "
                f"one for each of its {len(call.tensors)} tensors and {call.outputs} results, "
                "and None for other arguments"
            )
        placed: list[Placement] = []
        sizes = []
        for value, given in zip([*call.tensors, *results], [*inputs, *outputs], strict=True):
            shape = getattr(value, "shape", ())
            given = REPLICATE if given is None or value is None else given
            placed += check_placements(caller, [given], 1, len(shape))
            if isinstance(placed[-1], Shard):
                sizes.append(shape[placed[-1].dim])
        count = len(inputs)
        options.append(Option(tuple(placed[:count]), tuple(placed[count:]), tuple(sizes)))
    return Signature(options, meta=True)


def _split(whole: Tensor, layout: Layout, generator: torch.Generator) -> DTensor:
    """Terms are unequal and of mixed signs: `abs` would look linear on equal ones."""
    local = whole.detach().clone()
    for axis, placement in zip(layout.grid.axes, layout.placements, strict=True):
        if not placement.is_partial():
            continue
        noise = torch.randint(-4, 5, (axis.size, *whole.shape), generator=generator).to(whole)
        if placement is MAX:
            local = local - (noise.amax(0) - noise[axis.position])
        else:
            noise[0] -= noise.sum(0)
            local = local * (placement is AVG or axis.position == 0) + noise[axis.position]
    return wrap(layout.cut(local).contiguous(), layout)


def _placements_for(tensor: Tensor, axes: int) -> list[tuple[Placement, ...]]:
    shards = [REPLICATE, *map(Shard, range(tensor.ndim))]
    partials = [[SUM], [AVG], [MAX]] if tensor.is_floating_point() else [[]]
    combinations = (itertools.product(shards + kind, repeat=axes) for kind in partials)
    return list(dict.fromkeys(itertools.chain(*combinations)))


def check_sharding(
    function: Callable,
    *args: Any,
    device_mesh: DeviceMesh,
    max_trials: int = 2000,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> int:
    """Compare `function` on DTensors with `function` on whole tensors, over all placements.

    Every rank passes the same plain tensors. Results and inputs (which may have been written) are
    compared; past `max_trials` combinations, a fixed sample is. Returns the number tried, or
    raises `AssertionError` on every rank with the placements that went wrong.
    """
    grid, wholes = grid_of(device_mesh), tensors_in(args, kwargs)
    choices = [_placements_for(whole, len(grid.sizes)) for whole in wholes]
    total = math.prod(map(len, choices))
    generator, flag = torch.Generator().manual_seed(0), grid.layout((MAX,) * len(grid.sizes), ())
    accelerators = list({whole.device for whole in wholes if not whole.is_cpu})

    def run(tensors: Sequence[Tensor]) -> list:
        remaining = iter(tensors)
        call_args, call_kwargs = map_tensors(lambda _: next(remaining), args, kwargs)
        with torch.random.fork_rng(accelerators, device_type=device_mesh.device_type):
            values = tree_flatten([function(*call_args, **call_kwargs), tensors])[0]
        return [value for value in values if value is not None]

    expected = run([whole.detach().clone() for whole in wholes])
    numbers = (
        random.Random(0).sample(range(total), max_trials) if total > max_trials else range(total)
    )
    for number in numbers:
        placements = []
        for options in choices:
            number, index = divmod(number, len(options))
            placements.append(options[index])
        pairs = zip(wholes, placements, strict=True)
        values = run([_split(w, grid.layout(p, w.shape), generator) for w, p in pairs])
        actual = [v.full_tensor() if isinstance(v, DTensor) else v for v in values]
        problem = _compare(actual, expected, rtol, atol)
        failed = torch.tensor(int(bool(problem)), device=device_mesh.device_type)
        if move(failed, flag, flag.placed(grid.replicated)):
            raise AssertionError(
                f"{getattr(function, '__name__', function)} is wrong for inputs placed as "
                f"{placements}: {problem or 'see another rank'}"
            )
    return len(numbers)


def _compare(actual: list, expected: list, rtol: Any, atol: Any) -> str:
    try:
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        return str(error)
    return ""
