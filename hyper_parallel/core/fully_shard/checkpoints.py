"""Activation checkpoints, which run units again during backward.

Note [Checkpoints]
When a checkpoint recomputes, and whether it does at all, depends on what a rank's loss uses. So a
recomputation never communicates. The calls in an outermost checkpoint are a region of one tape,
even those of a reentrant one, which run without gradients. The walk gathers all of a region's units
where it first meets it, and a recomputation first walks that far. The walk then frees none of them
while a recomputation can yet come.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hyper_parallel.core import _torch
from hyper_parallel.core.fully_shard.callers import reentrant_checkpoints
from hyper_parallel.core.fully_shard.unit import Unit


class Checkpoints(NamedTuple):
    """Those that a call runs in, outermost first. A reentrant one hides any frames inside it."""

    frames: list[Any]
    nodes: list[Any]  # Of the reentrant ones.

    @staticmethod
    def under_way() -> "Checkpoints | None":
        frames = _torch.checkpoint_frames()
        nodes = [] if torch.is_grad_enabled() else reentrant_checkpoints()
        return Checkpoints(frames, nodes) if frames or nodes else None

    @property
    def outermost(self) -> Any:
        return (self.frames or self.nodes)[0]

    def call_before_recomputation(self, callback: Callable[[], None]) -> None:
        if self.frames:
            _torch.call_before_recomputation(self.frames[0], callback)
        else:
            self.nodes[0].register_prehook(lambda _: callback())


class Region:
    """The marks from `start` to before `stop`."""

    def __init__(self, start: int, checkpoints: Checkpoints) -> None:
        self.start = self.stop = start
        self.is_reentrant = not checkpoints.frames
        # If there are any, even units that no gradient passes through are run again.
        self.placeholders = (
            [] if self.is_reentrant else _torch.placeholders_of(checkpoints.outermost)
        )
        self.is_nested = False  # An inner checkpoint can recompute at any time.
        self.first_entry: dict[Unit, int] = {}
