"""Functions of local shards, made to take and return DTensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core._torch import tree_flatten, tree_unflatten

from .dtensor import DTensor, Placements
from .placements import Placement, check_placements


def _one_each(what: str, given: Sequence | None, values: list) -> Sequence:
    if given is None:
        return [None] * len(values)
    if len(given) != len(values):
        raise ValueError(
            f"local_map: {what} has {len(given)} entries for {len(values)} values; give one "
            "sequence of placements for each, and None for what is not a tensor"
        )
    return given


def _placed(index: int, value: Any, wanted: Placements | None, may_move: bool) -> Any:
    if not isinstance(value, DTensor) or wanted is None:
        return value
    wanted = check_placements("local_map", wanted, len(value.placements), value.ndim)
    if value._layout.placed(wanted).placements == value.placements:
        return value
    if not may_move:
        raise ValueError(
            f"local_map: input {index} is {value.placements}, not {wanted}; "
            "redistribute it, or pass redistribute_inputs=True"
        )
    return value.redistribute(placements=wanted)


def local_map(
    func: Callable | None = None,
    out_placements: Any = None,
    in_placements: Sequence[Placements | None] | None = None,
    in_grad_placements: Sequence[Placements | None] | None = None,
    device_mesh: DeviceMesh | None = None,
    *,
    redistribute_inputs: bool = False,
) -> Callable:
    """Make a function of local shards take and return DTensors. Without `func`, a decorator."""
    if out_placements and isinstance(out_placements[0], Placement):
        out_placements = (out_placements,)

    def call(func: Callable, args: tuple, kwargs: dict) -> Any:
        values, structure = tree_flatten(args)
        if DTensor not in map(type, values):
            return func(*args, **kwargs)
        wanted = _one_each("in_placements", in_placements, values)
        gradients = _one_each("in_grad_placements", in_grad_placements, values)
        layouts = []
        for index, value in enumerate(values):
            if isinstance(value, DTensor):
                value = _placed(index, value, wanted[index], redistribute_inputs)
                layouts.append(value._layout)
                values[index] = value.to_local(grad_placements=gradients[index])
        outputs, structure = tree_flatten(func(*tree_unflatten(values, structure), **kwargs))
        mesh = device_mesh or layouts[0].mesh
        # Even inputs are taken to give even outputs; otherwise the ranks exchange their sizes.
        check = False if all(layout.is_even for layout in layouts) else None
        for index, placements in enumerate(_one_each("out_placements", out_placements, outputs)):
            output = outputs[index]
            if isinstance(output, Tensor) != (placements is not None):
                raise ValueError(
                    f"local_map: output {index} is a {type(output).__name__} with "
                    f"out_placements {placements}; give placements for tensors, None for the rest"
                )
            if placements is not None:
                outputs[index] = DTensor.from_local(output, mesh, placements, run_check=check)
        return tree_unflatten(outputs, structure)

    def decorate(func: Callable) -> Callable:
        return functools.wraps(func)(lambda *args, **kwargs: call(func, args, kwargs))

    return decorate if func is None else decorate(func)
