"""Add sends and receives to a plan.

Note [One order for all messages]
NCCL ignores tags and does not buffer, so two ranks must post the messages between them in the
same order. Each message takes the simulated time at which it is produced, and both ends post it
at that point of their programs. Every program is then a part of one sorted list, in which
nothing depends on a later entry: even if every call blocks, the earliest one left can finish.
"""

from enum import Enum
from typing import NamedTuple

from hyper_parallel.core.pipeline.actions import Action, Message, Plan, stage_ranks
from hyper_parallel.core.pipeline.simulator import simulate

# Longer than any action, so that the receive is long posted and the wait costs nothing.
RETIRE_AFTER = 3


class Move(Enum):
    SEND = "send"
    RECEIVE = "receive"
    RETIRE = "retire"  # wait for a send, and let its buffers go


class Transfer(NamedTuple):
    move: Move
    message: Message


Program = list[Action | Transfer]


def posting_order(program: Program) -> list[Transfer]:
    return [e for e in program if isinstance(e, Transfer) and e.move is not Move.RETIRE]


def lower(plan: Plan) -> list[Program]:
    """Each rank's actions with its transfers. Stages that share a rank need none."""
    home = stage_ranks(plan)
    # Sorted by time; then transfers before compute; then by the sending rank.
    timed: list[list[tuple[tuple[float, int, int], Action | Transfer]]] = [[] for _ in plan]
    for rank, spans in enumerate(simulate(plan).spans):
        for action, start, end in spans:
            timed[rank].append(((start, 2, rank), action))
            message = action.produces(len(home))
            if message and home[message.target] != rank:
                timed[rank].append(((end, 0, rank), Transfer(Move.SEND, message)))
                timed[home[message.target]].append(
                    ((end, 0, rank), Transfer(Move.RECEIVE, message))
                )
                timed[rank].append(((end + RETIRE_AFTER, 1, rank), Transfer(Move.RETIRE, message)))
    return [[entry for _, entry in sorted(entries, key=lambda e: e[0])] for entries in timed]
