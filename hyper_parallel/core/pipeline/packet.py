"""What passes between stages, and its description for a rank that cannot see it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_parallel.core._torch import tree_flatten, tree_map, tree_unflatten
from hyper_parallel.core.shards import is_distributed, local

CONSTANTS = (type(None), bool, int, float, str, torch.Size, torch.dtype)


class Packet(NamedTuple):
    """A stage's arguments or their gradients, flattened and cut off from any graph."""

    leaves: list[Any]
    differentiable: tuple[int, ...] = ()
    """The positions of the leaves whose gradients must come back."""
    skeleton: Any = None
    """The nesting, with positions in place of leaves; None for a flat tuple of tensors."""


class Refusal(NamedTuple):
    """Stands in for every packet of a step that some rank cannot run, so that none is left
    waiting."""

    reason: str


Result = Packet | Refusal


class Layout(NamedTuple):
    """A DTensor, but for its local shard. Its mesh is known by axis names and shape, since the
    receiver's has other ranks."""

    kind: Any
    axes: tuple[str, ...] | None
    mesh_shape: tuple[int, ...]
    placements: tuple[Any, ...]
    shape: torch.Size


class Blank(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout | None

    def __repr__(self) -> str:
        placed = f" placed {self.layout.placements}" if self.layout else ""
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}{placed}"


def flatten(args: tuple[Any, ...], stage: int) -> tuple[list[Any], Any]:
    if all(isinstance(arg, Tensor) for arg in args):
        return list(args), None
    leaves, structure = tree_flatten(args)
    for leaf in leaves:
        if not isinstance(leaf, (Tensor, *CONSTANTS)):
            raise TypeError(
                f"stage {stage} returned a {type(leaf).__name__}; stages may pass on tensors, "
                "numbers, strings and None, in tuples, lists and dicts"
            )
    return leaves, tree_unflatten(range(len(leaves)), structure)


def unflatten(leaves: list[Any], skeleton: Any) -> Any:
    return leaves if skeleton is None else tree_map(leaves.__getitem__, skeleton)


def describe(packet: Result) -> tuple[Result, list[Tensor]]:
    """The packet with blanks for its tensors, and the plain tensors that fill them."""
    if isinstance(packet, Refusal):
        return packet, []
    leaves, tensors = [], []
    for leaf in packet.leaves:
        if isinstance(leaf, Tensor):
            tensors.append(local(leaf))
            leaf = Blank(tuple(tensors[-1].shape), leaf.dtype, _layout(leaf))
        leaves.append(leaf)
    return Packet(leaves, packet.differentiable, packet.skeleton), tensors


def _layout(tensor: Any) -> Layout | None:
    if not is_distributed(tensor):
        return None
    mesh = tensor.device_mesh
    return Layout(
        type(tensor), mesh.mesh_dim_names, tuple(mesh.shape), tuple(tensor.placements), tensor.shape
    )
