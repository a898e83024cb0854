"""The seven schedules, as pure functions from (ranks, stages, microbatches) to a plan.

Every stage meets the microbatches in order, so each function only writes down which stage does
what next, and `number` counts the microbatches off.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from hyper_parallel.core.pipeline.actions import Action, B, F, I, Kind, Plan, ScheduleError, W

Step = tuple[Kind, int]


def gpipe(ranks: int, stages: int, microbatches: int) -> Plan:
    """All forwards, then all backwards (Huang et al. 2019)."""
    _chunks_per_rank(ranks, stages, exactly=1)
    return looped_bfs(ranks, stages, microbatches)


def one_f_one_b(ranks: int, stages: int, microbatches: int) -> Plan:
    """Fill the pipeline, then take turns (PipeDream-Flush, Narayanan et al. 2021)."""
    _chunks_per_rank(ranks, stages, exactly=1)
    return [
        number(_take_turns([rank] * microbatches, [rank] * microbatches, ranks - rank - 1))
        for rank in range(ranks)
    ]


def looped_bfs(ranks: int, stages: int, microbatches: int) -> Plan:
    """GPipe round a ring, a stage's whole batch at a time (Lamy-Poirier 2023)."""
    return [
        number(_take_turns(*_visits(rank, ranks, stages, [microbatches]), stages * microbatches))
        for rank in range(ranks)
    ]


def interleaved_1f1b(ranks: int, stages: int, microbatches: int) -> Plan:
    """1F1B round a ring, about `ranks` microbatches at a time (Narayanan et al. 2021)."""
    rounds = _rounds(ranks, microbatches)
    lead = (_chunks_per_rank(ranks, stages) - 1) * rounds[0]
    return [
        number(_take_turns(*_visits(rank, ranks, stages, rounds), lead + 2 * (ranks - rank - 1)))
        for rank in range(ranks)
    ]


def interleaved_zero_bubble(ranks: int, stages: int, microbatches: int) -> Plan:
    """Interleaved 1F1B in which rank r runs its weight halves r late (ZB-H1, Qi et al. 2023)."""
    rounds = _rounds(ranks, microbatches)
    lead = (_chunks_per_rank(ranks, stages) - 1) * rounds[0]

    def steps(rank: int) -> Iterator[Step]:
        owed = []
        turns = _take_turns(*_visits(rank, ranks, stages, rounds), lead + ranks - rank - 1)
        for kind, stage in turns:
            yield (F if kind is F else I), stage
            if kind is B:
                owed.append((W, stage))
            if len(owed) > rank:
                yield owed.pop(0)
        yield from owed

    return [number(steps(rank)) for rank in range(ranks)]


def zbv_zero_bubble(ranks: int, stages: int, microbatches: int) -> Plan:
    """Stages go down the ranks and back up, and weight halves fill the gaps (Qi et al. 2024)."""
    _chunks_per_rank(ranks, stages, exactly=2)
    full = max(microbatches, 2 * ranks - 1)

    def steps(rank: int) -> Iterator[Step]:
        down, up, below = rank, stages - 1 - rank, ranks - rank
        turn_down, turn_up = ([(F, s), (I, s), (W, s)] for s in (down, up))
        yield from [(F, down)] * (2 * below - 1)
        yield from [(F, up), (F, down)] * rank
        yield from turn_up * below
        yield from (turn_down + turn_up) * (full - ranks)  # `number` drops the surplus forwards
        yield from [(I, down), (I, up)] * rank
        yield from [(I, down), (W, down)] * below
        yield from [(W, up)] * rank + [(W, down)] * rank

    return [number(steps(rank), microbatches) for rank in range(ranks)]


def dual_pipe_v(ranks: int, stages: int, microbatches: int) -> Plan:
    """DeepSeek's DualPipe folded into a V: whole backwards, split only while draining."""
    _chunks_per_rank(ranks, stages, exactly=2)
    full = max(microbatches, stages)

    def steps(rank: int) -> Iterator[Step]:
        down, up, below = rank, stages - 1 - rank, ranks - rank - 1
        yield from [(F, down)] * 2 * below
        yield from [(F, down), (F, up)] * (rank + 1)
        yield from [(I, up), (W, up), (F, up)] * below
        yield from [(F, down), (B, up), (F, up), (B, down)] * (full - stages + rank + 1)
        yield from [(B, up), (F, up), (B, down)] * below
        draining = [up, down] * (rank + 1)
        whole, owed = draining[: rank + 1], draining[rank + 1 :]
        yield from [(B, stage) for stage in whole] + [(I, stage) for stage in owed]
        for _ in range(below):
            yield from [(W, owed.pop(0)), (I, down)]
            owed.append(down)
        yield from [(W, stage) for stage in owed]

    return [number(steps(rank), microbatches) for rank in range(ranks)]


def number(steps: Iterable[Step], limit: int | None = None) -> list[Action]:
    """Give each (kind, stage) its next microbatch, leaving out those from `limit` on."""
    begun: defaultdict[tuple[bool, int], Iterator[int]] = defaultdict(itertools.count)
    owed: defaultdict[int, deque[int]] = defaultdict(deque)
    actions = []
    for kind, stage in steps:
        microbatch = owed[stage].popleft() if kind is W else next(begun[kind is F, stage])
        if kind is I:
            owed[stage].append(microbatch)
        if limit is None or microbatch < limit:
            actions.append(Action(kind, stage, microbatch))
    return actions


def _take_turns(forwards: list[int], backwards: list[int], warmup: int) -> Iterator[Step]:
    """`warmup` forwards, then one forward and one backward in turn until both run out."""
    yield from ((F, stage) for stage in forwards[:warmup])
    for turn, stage in enumerate(backwards):
        if warmup + turn < len(forwards):
            yield F, forwards[warmup + turn]
        yield B, stage


def _visits(rank: int, ranks: int, stages: int, rounds: list[int]) -> tuple[list[int], list[int]]:
    """The stage of each forward and of each backward: a round visits all of a rank's stages."""
    own = range(rank, _chunks_per_rank(ranks, stages) * ranks, ranks)
    return (
        [stage for size in rounds for stage in own for _ in range(size)],
        [stage for size in rounds for stage in reversed(own) for _ in range(size)],
    )


def _rounds(ranks: int, microbatches: int) -> list[int]:
    """As many near-equal rounds as will each fill the ring, the largest first."""
    count = max(1, microbatches // ranks)
    size, larger = divmod(microbatches, count)
    return [size + 1] * larger + [size] * (count - larger)


def _chunks_per_rank(ranks: int, stages: int, exactly: int | None = None) -> int:
    if exactly is not None and stages != exactly * ranks:
        raise ScheduleError(
            f"this schedule puts {exactly} stage(s) on each rank, so {ranks} rank(s) need "
            f"num_stages={exactly * ranks}, not {stages}"
        )
    if stages % ranks:
        raise ScheduleError(f"num_stages={stages} is not a multiple of the {ranks} ranks")
    return stages // ranks
