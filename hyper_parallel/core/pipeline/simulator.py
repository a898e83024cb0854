"""Play a plan against a clock: when each action runs, the bubble, and the live activations."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from hyper_parallel.core.pipeline.actions import (
    Action,
    B,
    F,
    I,
    Message,
    Plan,
    ScheduleError,
    W,
    stage_ranks,
)


class Span(NamedTuple):
    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    spans: list[list[Span]]
    """For each rank, its actions in order."""

    @property
    def makespan(self) -> float:
        return max(spans[-1].end for spans in self.spans)

    @property
    def bubble(self) -> float:
        """How long the busiest rank is idle during a step."""
        return self.makespan - max(sum(s.end - s.start for s in spans) for spans in self.spans)

    @property
    def peak_activations(self) -> list[int]:
        """For each rank, the most (stage, microbatch) pairs between forward and last backward."""
        change = {F: 1, I: 0, B: -1, W: -1}
        return [max(accumulate(change[s.action.kind] for s in spans)) for spans in self.spans]


def simulate(
    plan: Plan,
    *,
    forward: float = 1,
    input_grad: float = 1,
    weight_grad: float = 1,
    latency: float = 0,
) -> Timeline:
    """Start every action as early as it can.

    Costs are for one stage and one microbatch; a whole backward costs both halves. `latency`
    delays each message between two ranks.
    """
    if min(forward, input_grad, weight_grad, latency) < 0:
        raise ValueError("costs and latency cannot be negative")
    cost = {F: forward, I: input_grad, W: weight_grad, B: input_grad + weight_grad}
    home = stage_ranks(plan)
    spans: list[list[Span]] = [[] for _ in plan]
    arrival: dict[Message | None, float] = {None: 0}
    waiting: dict[Message | None, int] = {}
    runnable = list(range(len(plan)))
    while runnable:
        rank = runnable.pop()
        done = spans[rank]
        while len(done) < len(plan[rank]):
            action = plan[rank][len(done)]
            needed = action.consumes(len(home))
            if needed not in arrival:
                waiting[needed] = rank
                break
            start = max(arrival[needed], done[-1].end if done else 0)
            done.append(Span(action, start, start + cost[action.kind]))
            if sent := action.produces(len(home)):
                arrival[sent] = done[-1].end + latency * (home[sent.target] != rank)
                if sent in waiting:
                    runnable.append(waiting.pop(sent))
    if waiting:
        lines = [
            f"  rank {rank} cannot run {plan[rank][len(spans[rank])]} before stage "
            f"{message.source} (rank {home[message.source]}) has passed on that microbatch"
            for message, rank in sorted(waiting.items(), key=lambda item: item[1])
            if message
        ]
        raise ScheduleError("\n".join(["the schedule deadlocks:", *lines]))
    return Timeline(spans)
