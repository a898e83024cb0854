"""The words that a schedule is written in."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple


class Kind(str, Enum):
    FORWARD = "F"
    BACKWARD = "B"
    INPUT_GRAD = "I"  # the half of backward that the previous stage is waiting for
    WEIGHT_GRAD = "W"  # the half that nobody is waiting for


F, B, I, W = Kind.FORWARD, Kind.BACKWARD, Kind.INPUT_GRAD, Kind.WEIGHT_GRAD  # noqa: E741


class Message(NamedTuple):
    """The activations or gradients of one microbatch, going from one stage to its neighbour."""

    source: int
    target: int
    microbatch: int


class Action(NamedTuple):
    kind: Kind
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind.value}{self.microbatch}"

    def consumes(self, stages: int) -> Message | None:
        source = self.stage - 1 if self.kind is F else self.stage + 1
        if self.kind is W or not 0 <= source < stages:
            return None
        return Message(source, self.stage, self.microbatch)

    def produces(self, stages: int) -> Message | None:
        target = self.stage + 1 if self.kind is F else self.stage - 1
        if self.kind is W or not 0 <= target < stages:
            return None
        return Message(self.stage, target, self.microbatch)


Plan = Sequence[Sequence[Action]]
"""What each rank computes, in order."""

Planner = Callable[[int, int, int], Plan]
"""A schedule: a pure function of (ranks, stages, microbatches)."""


class ScheduleError(ValueError):
    """A schedule is incomplete, would deadlock, or does not fit the stages."""


def stage_ranks(plan: Plan) -> dict[int, int]:
    """The rank that each stage sits on."""
    return {action.stage: rank for rank, actions in enumerate(plan) for action in actions}
