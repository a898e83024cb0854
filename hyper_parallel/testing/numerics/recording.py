"""Record the outputs of a model's modules, and the gradients that come back to them."""

import contextlib
import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

from hyper_parallel.testing import _torch
from hyper_parallel.testing.intercept import unobserved
from hyper_parallel.testing.numerics.naming import named_parts

# A module's name, and the path to one tensor in what it returns.
Place = tuple[str, str]


@dataclass
class Output:
    """The times are ticks of the recording's clock."""

    value: torch.Tensor
    time: int
    gradient: torch.Tensor | None = None
    gradient_time: int = 0


def _tensors(output: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(output, torch.Tensor):
        yield path, output
    elif isinstance(output, Mapping | list | tuple):
        for key, item in output.items() if isinstance(output, Mapping) else enumerate(output):
            yield from _tensors(item, f"{path}[{key!r}]")
    elif is_dataclass(output):
        for field in fields(output):
            yield from _tensors(getattr(output, field.name), f"{path}.{field.name}")


def _inferring_shapes() -> bool:
    """Torch's pipeline stages first run on made-up data, to learn their shapes."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if "_inference" in frame.f_code.co_name and "pipelining" in frame.f_code.co_filename:
            return True
        frame = frame.f_back
    return False


class Recording(contextlib.ExitStack):
    """Records from `start` until it is closed."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.outputs: dict[Place, list[Output]] = defaultdict(list)
        self.inputs: list[torch.Tensor] = []  # The whole model's first argument, in each call.
        self.modules: dict[str, nn.Module] = {}
        self._clock = itertools.count(1)
        for name, module in named_parts(model):
            if not isinstance(module, nn.Module):
                raise TypeError(f"only modules have activations, and {name!r} is a tensor")
            # Of a wrapper and what it wraps, the inner one, unless that is compiled.
            if not hasattr(self.modules.get(name), "_orig_mod"):
                self.modules[name] = module
        parameters = (p for m in self.modules.values() for p in m.parameters(recurse=False))
        self._stale = {id(p) for p in parameters if p.grad is not None}

    def new_gradients(self, name: str) -> dict[str, torch.Tensor]:
        """Of one module's own parameters, unless they had gradients before the recording."""
        named = self.modules[name].named_parameters(recurse=False)
        return {k: p.grad for k, p in named if p.grad is not None and id(p) not in self._stale}

    def start(self) -> None:
        first_names = {id(module): name for name, module in reversed(self.modules.items())}
        for name in first_names.values():
            hook = functools.partial(self._record, name)
            self.callback(self.modules[name].register_forward_hook(hook).remove)

    @_torch.hidden_from_dynamo
    def _record(self, name: str, _module: nn.Module, inputs: Any, result: Any) -> None:
        if torch.compiler.is_compiling():
            return
        recomputing = _torch.current_backward_id() != -1
        if recomputing or _inferring_shapes():
            return
        if not name and inputs and type(inputs[0]) is torch.Tensor and inputs[0].numel():
            with unobserved():
                self.inputs.append(inputs[0].detach().clone())
        for path, tensor in _tensors(result):
            with unobserved():
                output = Output(tensor.detach().clone(), next(self._clock))
            self.outputs[name, path].append(output)
            if tensor.requires_grad:
                hook = functools.partial(self._record_gradient, output)
                self.callback(tensor.register_hook(hook).remove)

    def _record_gradient(self, output: Output, gradient: torch.Tensor | None) -> None:
        # A zero-bubble schedule takes the same gradient twice, so the first one stands.
        if gradient is not None and output.gradient is None:
            with unobserved():
                output.gradient = gradient.detach().clone()
            output.gradient_time = next(self._clock)
