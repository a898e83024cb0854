"""Prove a plan complete and free of deadlock before any rank runs it."""

from collections import defaultdict

from hyper_parallel.core.pipeline.actions import Action, Kind, Message, Plan, ScheduleError
from hyper_parallel.core.pipeline.program import Move, Program, lower, posting_order


def verify(plan: Plan, stages: int, microbatches: int) -> list[Program]:
    """Return what each rank will run, transfers included, or raise `ScheduleError`."""
    check_complete(plan, stages, microbatches)
    programs = lower(plan)
    check_transfers(programs)
    return programs


def check_complete(plan: Plan, stages: int, microbatches: int) -> None:
    """Each stage is on one rank, and takes each microbatch through F, B or through F, I, W."""
    home: dict[int, int] = {}
    history: dict[tuple[int, int], str] = defaultdict(str)
    for rank, actions in enumerate(plan):
        if not actions:
            raise ScheduleError(f"rank {rank} has no actions")
        for action in actions:
            if not isinstance(action, Action) or not isinstance(action.kind, Kind):
                raise ScheduleError(
                    f"rank {rank} has {action!r}, which is not an Action(Kind, stage, microbatch)"
                )
            kind, stage, microbatch = action
            if stage not in range(stages) or microbatch not in range(microbatches):
                raise ScheduleError(
                    f"rank {rank} has {action}, outside the {stages} stages and "
                    f"{microbatches} microbatches"
                )
            if home.setdefault(stage, rank) != rank:
                raise ScheduleError(f"stage {stage} is on both rank {home[stage]} and rank {rank}")
            history[stage, microbatch] += kind.value
    for stage in range(stages):
        for microbatch in range(microbatches):
            if (seen := history[stage, microbatch]) not in ("FB", "FIW"):
                raise ScheduleError(
                    f"stage {stage} must take microbatch {microbatch} through F, B or through "
                    f"F, I, W, but has {', '.join(seen) or 'no action for it'}"
                )


def check_transfers(programs: list[Program]) -> None:
    """Replay the transfers under the strictest reading of NCCL's ordering.

    A rank has one queue, and a send or receive holds it until the peer's queue has reached the
    other end of the same message. What finishes this way also finishes with a queue per pair,
    or with buffered sends.
    """
    queues = [iter(posting_order(program)) for program in programs]
    blocked: dict[Message, tuple[int, Move]] = {}
    runnable = list(range(len(programs)))
    while runnable:
        rank = runnable.pop()
        for move, message in queues[rank]:
            if message not in blocked:
                blocked[message] = rank, move
                break
            runnable.append(blocked.pop(message)[0])
    if blocked:
        lines = sorted(
            f"  rank {rank} waits to {move.value} microbatch {microbatch}, stage {source} to {to}"
            for (source, to, microbatch), (rank, move) in blocked.items()
        )
        raise ScheduleError("\n".join(["the transfers deadlock under NCCL's ordering:", *lines]))
