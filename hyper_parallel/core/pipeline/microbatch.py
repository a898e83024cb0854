"""Cut a batch into microbatches, and join their outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core._torch import tree_flatten, tree_map, tree_unflatten


class Splitter:
    """Cuts tensors as `tensor_split` does. Anything else goes to every microbatch whole."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.breaks: set[int] = set()
        """The microbatches whose shapes differ from the one before."""
        self.detached: list[tuple[Tensor, Tensor]] = []

    def split(self, name: str, value: Any, spec: Any = 0) -> Sequence[Any]:
        """`spec` is a dim, an object with a `split_dim`, or None for "do not cut"."""
        if isinstance(value, Tensor):
            return self._split_tensor(name, value, getattr(spec, "split_dim", spec))
        leaves, structure = tree_flatten(value)
        if not any(isinstance(leaf, Tensor) for leaf in leaves):
            return [value] * self.count
        columns = [self.split(name, leaf, spec) for leaf in leaves]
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
            name: self.split(name, value, (specs or {}).get(name, 0))
            for name, value in kwargs.items()
        }
        return [{name: parts[i] for name, parts in columns.items()} for i in range(self.count)]

    def _split_tensor(self, name: str, tensor: Tensor, dim: Any) -> Sequence[Tensor]:
        if tensor.requires_grad and not tensor.is_leaf and torch.is_grad_enabled():
            # The graph that made it can run backward only once, at the end of the step.
            self.detached.append((tensor, tensor.detach().requires_grad_()))
            tensor = self.detached[-1][1]
        if not isinstance(dim, int) or tensor.ndim == 0:
            return [tensor] * self.count
        if not -tensor.ndim <= dim < tensor.ndim or tensor.size(dim) < self.count:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, and dim {dim} of that cannot fill "
                f"{self.count} microbatches. Use fewer; or, if every microbatch should get all "
                "of it, give it None in args_chunk_spec or kwargs_chunk_spec"
            )
        self.breaks.add(tensor.size(dim) % self.count)
        return tensor.tensor_split(self.count, dim)

    def backward(self) -> None:
        """Pass the step's gradients on to whatever computed the inputs."""
        reached = [(tensor, leaf.grad) for tensor, leaf in self.detached if leaf.grad is not None]
        if reached:
            torch.autograd.backward(*zip(*reached, strict=True))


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
        if not isinstance(parts[0], Tensor) or not isinstance(dim, int):
            return parts[0]
        return torch.cat(parts, dim) if parts[0].ndim else torch.stack(parts)

    return join(*outputs) if isinstance(outputs[0], Tensor) else tree_map(join, *outputs)
