"""Give the parts of a model the names that they have in the unwrapped, unsplit model."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def with_parents(name: str) -> list[str]:
    """`""`, `a` and `a.b`, for `a.b`."""
    return ["", *(name[:end] for end, letter in enumerate(f"{name}.") if letter == ".")]


def named_parts(model: Any, name: str = "") -> Iterator[tuple[str, nn.Module | torch.Tensor]]:
    """Every module in `model`, parents first, and every tensor that was passed by itself.

    A wrapper has the name of what it wraps. The stages in a list share one name space.
    """
    if isinstance(model, torch.Tensor):
        yield name or "tensor", model
    elif isinstance(model, nn.Module):
        yield name, model
        for key, child in model._modules.items():
            if child is not None:
                wrapped = key in _WRAPPED or isinstance(model, DistributedDataParallel)
                yield from named_parts(child, name if wrapped else join(name, key))
    elif isinstance(model, Mapping):
        for key, part in model.items():
            yield from named_parts(part, join(name, str(key)))
    elif isinstance(model, list | tuple | Iterator):
        for index, part in enumerate(model):
            if isinstance(part, torch.Tensor):
                yield join(name, str(index)), part
            else:
                yield from _named_stage(part, name)
    elif hasattr(model, "submod"):
        yield from _named_stage(model.submod, name)
    else:
        raise TypeError(
            "expected a module, a tensor, a pipeline stage, or a list or dict of them, "
            f"got {type(model).__name__}" + (f" for {name!r}" if name else "")
        )


def _named_stage(stage: Any, name: str) -> Iterator[tuple[str, nn.Module | torch.Tensor]]:
    """Layers that `split_layers` dealt out remember their names in the whole model."""
    for label in getattr(stage, "_pipeline_names", [""]):
        yield from named_parts(stage, join(name, label))


def modules_of(model: Any) -> list[nn.Module]:
    return [part for _, part in named_parts(model) if isinstance(part, nn.Module)]


def named_tensors(model: Any) -> Iterator[tuple[str, str, torch.Tensor]]:
    """The role ("value" or "buffer"), name and tensor of each parameter and buffer.

    A tied parameter comes once under each of its names.
    """
    for name, part in named_parts(model):
        if isinstance(part, torch.Tensor):
            yield "value", name, part
            continue
        if hasattr(part, "unshard") and hasattr(part, "reshard"):
            part.reshard()  # type: ignore[operator]  # Only the shards have the gradients.
        for role, tensors in (("value", part._parameters), ("buffer", part._buffers)):
            for key, tensor in tensors.items():
                if tensor is not None:
                    yield role, join(name, key), tensor
