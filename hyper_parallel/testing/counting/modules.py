"""Tell which module of a model a call belongs to, in forward and in backward.

Autograd numbers its nodes in the order of their creation. So it is enough to note the next
number whenever a module is entered or left: in backward, the running node's number finds the
module that made it. Nothing is added to the graph, and a module called twice needs no care.
"""

import bisect
import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from hyper_parallel.testing import _torch

# The next node number, the module running from there on, and the backward that it runs inside.
Mark = tuple[int, str | None, int]
KEPT_MARKS = 200_000


class Trails(threading.local):
    """Each thread numbers its own nodes, so each has its own marks."""

    @_torch.hidden_from_dynamo
    def __init__(self, everyones: list[list[Mark]]) -> None:
        self.everyones = everyones
        self.marks: list[Mark] = [(-1, None, -1)]
        everyones.append(self.marks)


# Kept with the model, because forward and backward are often counted in separate blocks.
_trails: "weakref.WeakKeyDictionary[nn.Module, Trails]" = weakref.WeakKeyDictionary()


@_torch.passed_over_by_dynamo
def _marked_call(
    trails: Trails, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return call(*args, **kwargs)
    marks = trails.marks
    _, outer, outer_backward = marks[-1]
    marks.append((_torch.next_node_number(), name, _torch.current_backward_id()))
    try:
        return call(*args, **kwargs)
    finally:
        marks.append((_torch.next_node_number(), outer, outer_backward))


def _module_at(marks: list[Mark], number: int) -> str | None:
    return marks[bisect.bisect_left(marks, (number + 1,)) - 1][1]


def _sharded_module() -> nn.Module | None:
    """The module whose parameters `fully_shard` is moving: in a prefetch, not the running one."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if "fully_shard" in frame.f_code.co_filename:
            modules = getattr(frame.f_locals.get("self"), "modules", None)
            if isinstance(modules, list | tuple) and modules:
                return modules[0]
        frame = frame.f_back
    return None


class ModuleTracker:
    def __init__(self, model: nn.Module) -> None:
        self.names = {module: name for name, module in model.named_modules()}
        if model not in _trails:
            _trails[model] = Trails([])
        self._trails = _trails[model]
        for marks in self._trails.everyones:
            del marks[1:-KEPT_MARKS]

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        undo = [
            _torch.wrap_module_call(module, _marked_call, self._trails, name)
            for module, name in self.names.items()
        ]
        try:
            yield
        finally:
            for unwrap in undo:
                unwrap()

    @functools.cached_property
    def _is_sharded(self) -> bool:
        """Asked at the first call, since the model may be sharded inside the mode."""
        return any(hasattr(cls, "unshard") for cls in set(map(type, self.names)))

    @functools.cached_property
    def _owners(self) -> dict[int, str]:
        named = reversed(self.names.items())
        return {id(p): name for module, name in named for p in module.parameters(recurse=False)}

    def current(self, backward_id: int) -> str | None:
        if self._is_sharded and (sharded := _sharded_module()) in self.names:
            return self.names[sharded]
        own = self._trails.marks
        _, name, entered_in = own[-1]
        if backward_id == -1 or (name is not None and entered_in == backward_id):
            return name
        node = _torch.current_autograd_node()
        if node is None:
            return None
        if hasattr(node, "variable"):
            return self._owners.get(id(node.variable))
        # An accelerator's backward thread runs nodes that another thread made.
        trails = [own] if _torch.inside_backward_call() else self._trails.everyones
        found = (_module_at(marks, _torch.node_number(node)) for marks in trails)
        return next((name for name in found if name is not None), None)
