"""What a sharding rule is: the ways to run an operator along one mesh axis.

A rule takes a `Call` and returns a `Signature`, most often through `labelled`. It may instead
return a function, which is run on the DTensors in the operator's place, or `None`, to have the
operator run on whole tensors.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from .layout import Layout, dense_stride
from .placements import AVG, REPLICATE, SUM, Partial, Placement, Shard


class Operand:
    """A tensor argument, as a rule sees it."""

    def __init__(self, layout: Layout, dtype: torch.dtype) -> None:
        self.layout, self.dtype = layout, dtype
        self.shape, self.ndim = layout.shape, layout.ndim
        self.mesh, self.placements = layout.mesh, layout.placements

    @property
    def is_channels_last(self) -> bool:
        usual = dense_stride(self.shape, (0, *range(2, self.ndim), 1)) if self.ndim > 3 else None
        return self.layout.order is not None and self.layout.stride == usual

    def wrap_dim(self, dim: int) -> int:
        bound = max(self.ndim, 1)
        if not -bound <= dim < bound:
            raise IndexError(
                f"Dimension out of range (expected to be in range of [{-bound}, {bound - 1}], "
                f"but got {dim})"
            )
        return dim % bound

    def labels(self, *whole: int) -> list[Any]:
        """Each dim labelled with its number, except those that must stay `whole`."""
        skipped = set(map(self.wrap_dim, whole))
        return [None if dim in skipped else dim for dim in range(self.ndim)]

    def broadcast(self, shape: Sequence[int], labels: Sequence[Any] | None = None) -> list[Any]:
        """The labels of `shape` that this operand has when it is broadcast to it."""
        lead = len(shape) - self.ndim
        labels = range(len(shape)) if labels is None else labels
        return [
            None if lead + dim < 0 or (size == 1 != shape[lead + dim]) else labels[lead + dim]
            for dim, size in enumerate(self.shape)
        ]


class Call:
    """An operator's arguments, as attributes with the names of its schema."""

    def __init__(
        self,
        name: str,
        given: tuple[list, dict],
        arguments: dict[str, Any],
        tensors: list[Operand],
        outputs: int,
    ) -> None:
        vars(self).update(arguments)
        self.name, self.arguments, self.tensors, self.outputs = name, arguments, tensors, outputs
        self.given, self.get, self.in_place = given, arguments.get, False

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{self.name} has no argument {name}")


class Option(NamedTuple):
    """If the tensors lie as `inputs`, running the operator on the shards gives `outputs`."""

    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]
    # The lengths of the dims that are sharded together. An output has the first.
    sizes: tuple[int, ...] = ()

    def fits(self, counts: Sequence[int]) -> bool:
        """Whether cutting into `counts` pieces gives each rank the same fraction of each dim."""
        if len(set(self.sizes)) < 2 or not any(size % math.prod(counts) for size in self.sizes):
            return True
        first, count = self.sizes[0], math.prod(counts)
        return count in counts and all(
            -(-size // count) * first == -(-first // count) * size for size in self.sizes
        )


class Chosen(NamedTuple):
    """The layouts that the planner settled on. `outputs` is known only under `meta`."""

    inputs: dict[Operand, Layout]
    outputs: list[Any]


@dataclasses.dataclass
class Signature:
    options: list[Option]
    # Output shapes come from a run on meta tensors, and not from the shards and the labels.
    meta: bool = False
    # Outputs are laid out in memory like the first input of their rank; otherwise contiguously.
    keeps_order: bool = False
    # The kernel takes empty shards. If not, a rank with one fills in its outputs without it.
    takes_empty: bool = False
    # Arguments that differ on a shard, such as sizes, by name.
    local_arguments: Callable[[Chosen], dict[str, Any]] | None = None
    # Given the operator, what to run on shards in its place.
    kernel: Callable[[Callable, Chosen], Callable] | None = None
    # Inputs that are written although the schema does not say so.
    writes: Sequence[Operand | None] = ()


Rule = Callable[[Call], Signature | Callable | None]
_Rule = TypeVar("_Rule", bound=Rule)
Labels = Sequence[Hashable]

# By the operator's name, which covers its overloads and its in-place and out= forms.
rules: dict[str, Rule] = {}


def rule(names: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        rules.update(dict.fromkeys(names.split(), function))
        return function

    return register


def adds_exactly(dtype: torch.dtype) -> bool:
    """Narrow integers wrap and bools saturate, so their sums cannot be put off."""
    return dtype.is_floating_point or dtype.is_complex or dtype is torch.int64


def labelled(
    call: Call,
    inputs: Mapping[Any, Labels],
    outputs: Sequence[Labels | None],
    *,
    reduce: Partial | None = None,
    added: Operand | None = None,
    linear: Iterable[Sequence[Operand | None]] = (),
    selects: Sequence[Operand] = (),
    scaled: Mapping[Hashable, Sequence[int]] | None = None,
    **fields: Any,
) -> Signature:
    """Name the dims, as in `einsum`: those with one label can be sharded together.

    A dim labelled `None`, and an input that is not mentioned, stays whole. An output without a
    sharded label is `reduce` (then the input `added` must count once), or replicated if its
    labels are `None`. A sum passes through each group of inputs in `linear`, and any Partial
    through the inputs whose values the operator only `selects`. Dims with one label must be
    equally long, unless `scaled` lists their lengths.
    """
    named = [(tensor, inputs.get(tensor, ())) for tensor in call.tensors]
    sharded = {
        labels[dim]: None for t, labels in named for dim in t.layout.cuts if dim < len(labels)
    }
    if not fields.get("takes_empty") and not all(t.layout.numel for t in call.tensors):
        sharded.clear()
    options = []
    for label in sharded:
        if label is None:
            continue
        sizes = [t.shape[labels.index(label)] for t, labels in named if label in labels]
        if scaled and label in scaled:
            sizes = list(scaled[label])
        elif len(set(sizes)) > 1:
            continue
        results = [
            REPLICATE if labels is None else _shard(labels, label, reduce) for labels in outputs
        ]
        if None not in results:
            lacking = {added: reduce} if reduce in results else {}
            needed = [_shard(labels, label, lacking.get(t, REPLICATE)) for t, labels in named]
            options.append(Option(tuple(needed), tuple(results), tuple(sizes)))
    if any(tensor.layout.is_partial for tensor in call.tensors):
        if len({tensor.dtype for tensor in selects}) > 1:
            linear, selects = [selects], ()
        for group in linear:
            members = [tensor for tensor in group if isinstance(tensor, Operand)]
            if all(adds_exactly(tensor.dtype) for tensor in members):
                options += _pass_through(call, members, len(outputs), (SUM, AVG))
        options += _pass_through(call, selects, len(outputs), None)
    return Signature(options, **fields)


def _shard(labels: Labels, label: Hashable, otherwise: Any) -> Any:
    return Shard(labels.index(label)) if label in labels else otherwise


def _pass_through(
    call: Call, group: Sequence[Operand], outputs: int, kinds: Sequence[Partial] | None
) -> list[Option]:
    present = {p: None for tensor in group for p in tensor.placements if isinstance(p, Partial)}
    return [
        Option(tuple(p if t in group else REPLICATE for t in call.tensors), (p,) * outputs)
        for p in present
        if kinds is None or p in kinds
    ]


def broadcast_shape(shapes: Iterable[Sequence[int]]) -> list[int]:
    """Lengths that do not broadcast are left for the operator itself to refuse."""
    result: list[int] = []
    for shape in shapes:
        result[:0] = [1] * (len(shape) - len(result))
        for dim in range(-len(shape), 0):
            if shape[dim] != 1:
                result[dim] = shape[dim]
    return result


def local_size(name: str) -> Callable[[Chosen], dict[str, Any]]:
    """For `local_arguments`: the argument `name` is the shape of the output."""
    return lambda chosen: {name: list(chosen.outputs[0].local_shape)}
