"""Cut a batch into microbatches, and join their outputs."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core._torch import tree_flatten, tree_map, tree_unflatten
from hyper_parallel.core.pipeline.packet import CONSTANTS


class Splitter:
    """Cuts tensors as `tensor_split` does. Anything else goes to every microbatch whole."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.breaks: set[int] = set()
        """The microbatches whose shapes differ from the one before."""
        self.detached: list[tuple[Tensor, Tensor]] = []

    def split(
        self, name: str, value: Any, spec: Any = 0, broadcasts: bool = False
    ) -> Sequence[Any]:
        """`spec` is a dim, an object with a `split_dim`, or None for "do not cut".

        With `broadcasts`, a tensor of size 1 on that dim is not cut either.
        """
        if isinstance(value, Tensor):
            return self._split_tensor(name, value, getattr(spec, "split_dim", spec), broadcasts)
        leaves, structure = tree_flatten(value)
        if not any(isinstance(leaf, Tensor) for leaf in leaves):
            return [value] * self.count
        columns = [self.split(name, leaf, spec, broadcasts) for leaf in leaves]
        return [tree_unflatten(row, structure) for row in zip(*columns, strict=True)]

    def split_args(self, args: Sequence[Any], specs: Sequence[Any] | None) -> list[tuple[Any, ...]]:
        if specs is not None and len(specs) != len(args):
            raise ValueError(f"args_chunk_spec has {len(specs)} entries for {len(args)} arguments")
        columns = [
            self.split(f"argument {position}", value, specs[position] if specs else 0)
            for position, value in enumerate(args)
        ]
        return list(zip(*columns, strict=True)) or [()] * self.count

    def split_kwargs(
        self, kwargs: Mapping[str, Any], specs: Mapping[str, Any] | None
    ) -> list[dict[str, Any]]:
        columns = {
            name: self.split(name, value, (specs or {}).get(name, 0), broadcasts=True)
            for name, value in kwargs.items()
        }
        return [{name: parts[i] for name, parts in columns.items()} for i in range(self.count)]

    def _split_tensor(
        self, name: str, tensor: Tensor, dim: Any, broadcasts: bool
    ) -> Sequence[Tensor]:
        if tensor.requires_grad and not tensor.is_leaf and torch.is_grad_enabled():
            # The graph that made it can run backward only once, at the end of the step.
            self.detached.append((tensor, tensor.detach().requires_grad_()))
            tensor = self.detached[-1][1]
        if not isinstance(dim, int) or tensor.ndim == 0:
            return [tensor] * self.count
        size = tensor.size(dim) if -tensor.ndim <= dim < tensor.ndim else 0
        if broadcasts and size == 1:
            return [tensor] * self.count
        if size < self.count:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, and dim {dim} of that cannot fill "
                f"{self.count} microbatches. Use fewer; or, if every microbatch should get all "
                "of it, give it None in args_chunk_spec or kwargs_chunk_spec"
            )
        self.breaks.add(size % self.count)
        return tensor.tensor_split(self.count, dim)

    def backward(self) -> None:
        """Pass the step's gradients on to whatever computed the inputs."""
        if reached := [pair for pair in self.detached if pair[1].grad is not None]:
            tensors, leaves = zip(*reached, strict=True)
            torch.autograd.backward(tensors, [leaf.grad for leaf in leaves])


def merge(outputs: Sequence[Any], spec: Any = 0) -> Any:
    """Join the microbatches' outputs. `spec` is one dim for all, or a structure of them."""
    if isinstance(spec, dict):
        return {key: merge([output[key] for output in outputs], spec[key]) for key in outputs[0]}
    if isinstance(spec, (tuple, list)):
        if isinstance(outputs[0], Tensor):
            return merge(outputs, *spec)
        return tuple(merge(*pair) for pair in zip(zip(*outputs, strict=True), spec, strict=True))
    dim = getattr(spec, "split_dim", spec)

    def join(*parts: Any) -> Any:
        first = parts[0]
        if not isinstance(first, Tensor):
            is_constant = isinstance(first, CONSTANTS) and all(part == first for part in parts)
            return first if is_constant else list(parts)
        if not isinstance(dim, int):
            return first
        return torch.cat(parts, dim) if first.ndim else torch.stack(parts)

    return map_leaves(join, *outputs)


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """`tree_map`, which also looks inside dataclasses."""

    def visit(*leaves: Any) -> Any:
        if not dataclasses.is_dataclass(leaves[0]) or isinstance(leaves[0], type):
            return function(*leaves)
        result = copy.copy(leaves[0])
        for field in dataclasses.fields(result):
            value = map_leaves(function, *(getattr(leaf, field.name) for leaf in leaves))
            object.__setattr__(result, field.name, value)  # it may be frozen
        return result

    return function(*trees) if isinstance(trees[0], Tensor) else tree_map(visit, *trees)
