"""Check that every rank holds the same values."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.testing.findings import Evidence, name_ranks
from hyper_parallel.testing.intercept import unobserved
from hyper_parallel.testing.numerics.diagnosis import differing_replicas, name_replicas
from hyper_parallel.testing.numerics.divergence import divergence, exchange, listed, own_rank
from hyper_parallel.testing.numerics.naming import named_tensors
from hyper_parallel.testing.numerics.tensors import (
    difference,
    digest,
    is_dtensor,
    is_held,
    mesh_ranks,
    on_host,
    widened,
)

# A tensor's name, and which piece of it this is. Equal pieces must hold equal values.
Piece = tuple[str, tuple[int, ...]]


def assert_replicated(tensor_or_module: Any, group: Any = None, *, gradients: bool = False) -> None:
    """Raise `Divergence` on every rank of `group` unless they all hold exactly the same values.

    A module stands for its parameters and buffers, and with `gradients` for those too. Of a
    DTensor, the ranks that hold the same shard are compared.
    """
    __tracebackhide__ = True
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"this mesh has {group.ndim} axes: pass one, as in mesh['dp']")
        group = group.get_group()
    if group is not None and dist.get_rank(group) < 0:
        return
    within_mesh = group is None and is_dtensor(tensor_or_module)
    with unobserved(), torch.no_grad():
        pieces = dict(_pieces(tensor_or_module, gradients, within_mesh))
        digests = exchange({piece: digest(on_host(t)) for piece, t in pieces.items()}, group)
        holders: dict[Piece, dict[int, bytes]] = {}
        for rank, held in digests.items():
            for piece, value in held.items():
                holders.setdefault(piece, {})[rank] = value
        if not within_mesh:
            _require_everywhere(digests)
        differing = [piece for piece, by in holders.items() if len(set(by.values())) > 1]
        if not differing:
            return
        first = differing[0]
        classes = differing_replicas(holders[first])
        pair = classes[0][0], classes[1][0]
        values = exchange(on_host(pieces[first]).clone() if own_rank() in pair else None, group)
    others = [name for name, _ in differing if name != first[0]]
    raise divergence(
        f"{first[0]}: {name_replicas(classes)}{_contrast(values[pair[0]], values[pair[1]])}",
        [Evidence(r, f"value {n}") for n, ranks in enumerate(classes, 1) for r in ranks],
        [f"Replicas of these differ too: {listed(others)}"] if others else [],
    )


def _pieces(model: Any, gradients: bool, within_mesh: bool) -> Iterator[tuple[Piece, torch.Tensor]]:
    named: list[tuple[str, Any]] = [(name, tensor) for _, name, tensor in named_tensors(model)]
    if gradients:
        named += [(f"{n}.grad", t.grad) for n, t in named if t.is_leaf and t.grad is not None]
    for name, tensor in named:
        if not is_held(tensor):
            continue
        if not is_dtensor(tensor):
            yield (name, ()), tensor
            continue
        axes = zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
        shard = [index for index, placement in axes if not placement.is_replicate()]
        yield (name, (*shard, *(mesh_ranks(tensor) if within_mesh else ()))), tensor.to_local()


def _require_everywhere(digests: dict[int, dict[Piece, bytes]]) -> None:
    names = {rank: {name for name, _ in held} for rank, held in digests.items()}
    for name in dict.fromkeys(name for held in digests.values() for name, _ in held):
        if lacking := [rank for rank in names if name not in names[rank]]:
            raise divergence(f"{name}: other replicas have it, but not {name_ranks(lacking)}")


def _contrast(first: Any, second: Any) -> str:
    if first.shape != second.shape:
        return f" in shape: {list(first.shape)} and {list(second.shape)}"
    if first.dtype != second.dtype:
        return f" in dtype: {first.dtype} and {second.dtype}"
    unequal = (first != second) & ~(first.isnan() & second.isnan())
    largest = float(difference(widened(first), widened(second))[unequal].abs().max())
    return f" in {int(unequal.sum())} of {first.numel()} elements, by up to {largest:.3g}"
