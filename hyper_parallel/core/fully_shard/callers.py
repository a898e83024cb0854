"""What a unit was called from. Only the stack tells: these callers have none of our hooks."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn

from hyper_parallel.core import _torch


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def outermost_call() -> dict[str, Any]:
    """The locals of the outermost call of a module, sharded or not. More may be stored there."""
    calls = [
        f for f in _frames() if f.f_code is _torch.MODULE_CALL or f.f_code.co_name == "forward"
    ]
    # From the outside in, as reading a frame's locals keeps them alive.
    for frame in reversed(calls):
        if isinstance(frame.f_locals.get("self"), nn.Module):
            return frame.f_locals
    return {}


def reentrant_checkpoints() -> list[Any]:
    """The autograd nodes whose backward will run the current forward again, outermost first."""
    nodes = []
    for frame in _frames() if _torch.may_be_in_function_forward() else ():
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",):
            node = frame.f_locals["ctx"]
            # By name, as other libraries have their own. One with no edges is in no graph.
            if "Checkpoint" in type(node).__name__ and getattr(node, "next_functions", None):
                nodes.append(node)
    return nodes[::-1]
