"""Cut a staged partition into runs whose temporaries fit an allowance."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

from hyper_parallel.core.optimizer.adapter import Active, ElementwiseAdapter
from hyper_parallel.core.optimizer.pager import Staged
from hyper_parallel.core.optimizer.partition import CUT_ELEMENTS, SERIAL_ELEMENTS
from hyper_parallel.core.optimizer.runs import JoinedRun, Kind, LongRun, Run, Segment

# Room for the temporaries, as a share of the staging buffers. With the partitions' slack, it
# keeps a step within 10% of two partitions.
SCRATCH_SHARE = 0.085
LEAST_SCRATCH_BYTES = 8 * 1024


def plan_runs(
    adapter: ElementwiseAdapter, pieces: list[Staged], active: Active, staging: int, packed: bool
) -> list[Callable[[Active], None]]:
    """Runs over `pieces`, in order, beside staging buffers of `staging` bytes."""
    allowance = max(LEAST_SCRATCH_BYTES, int(SCRATCH_SHARE * staging))
    runs: list[tuple[Kind, list[Segment]]] = []
    room = 0.0
    for staged in pieces:
        group, param, _ = active[staged.param_id]
        owner = staged.owner
        kernel = adapter.kernel(adapter.optimizer.param_groups[group], param)
        resident = tuple(key for key in adapter.keys if key in owner and key not in owner.swapped)
        kind = Kind(group, owner.dtype, kernel, resident)
        if packed and _gains_by_joining(staged, kind, allowance):
            kind = kind._replace(joined=True)
        segments = list(_segments(staged, _limit(kind, allowance)))
        if len(segments) > 1 and kernel.can_postpone and _is_simple(staged, kind):
            runs.append((kind._replace(long=True), segments))
            continue
        for segment in segments:
            own = kind._replace(decayed=True) if segment.start < owner.decayed else kind
            fits = segment.numel <= room and own == runs[-1][0]
            if not fits or (own.joined and not segment.follows(runs[-1][1][-1])):
                runs.append((own, []))
                room = _limit(own, allowance)
            runs[-1][1].append(segment)
            room -= segment.numel
    return [_run(adapter, kind, segments, _limit(kind, allowance)) for kind, segments in runs]


def _run(
    adapter: ElementwiseAdapter, kind: Kind, segments: list[Segment], limit: float
) -> Callable[[Active], None]:
    if kind.long:
        return LongRun(adapter, kind, segments)
    run = JoinedRun if kind.joined and len(segments) > 1 else Run
    longest = max(segment.numel for segment in segments)
    return run(adapter, kind, segments, thrifty=3 * longest > limit)  # Else there is room to spare.


def _limit(kind: Kind, allowance: int) -> float:
    """The most elements whose temporaries may be alive at once."""
    if not kind.kernel.temporaries:
        return math.inf
    copies = kind.kernel.temporaries + 2 * len(kind.resident) + 2 * kind.joined
    numel = max(1, allowance // (copies * kind.dtype.itemsize * CUT_ELEMENTS)) * CUT_ELEMENTS
    return min(numel, SERIAL_ELEMENTS) if kind.joined else numel


def _is_simple(staged: Staged, kind: Kind) -> bool:
    """Whether all the state is staged, and no failed step has left the parameter part way."""
    return not (kind.resident or staged.owner.updated or staged.owner.decayed)


def _gains_by_joining(staged: Staged, kind: Kind, allowance: int) -> bool:
    """A CPU pays by the tensor and the operation, unless the update is fused."""
    owner = staged.owner
    return (
        owner.device.type == "cpu"
        and kind.kernel.temporaries > 0
        and _is_simple(staged, kind)
        and len(owner.pieces) == 1
        and owner.cuttable
        and owner.order.is_row_major
        and owner.numel % CUT_ELEMENTS == 0
        and 2 * owner.numel <= _limit(kind._replace(joined=True), allowance)
    )


def _segments(staged: Staged, limit: float) -> Iterator[Segment]:
    """What is left to update of a piece, in even parts. See Note [Unfinished steps]."""
    owner, (start, stop, _) = staged.owner, staged.piece
    if not owner.cuttable:
        yield Segment(staged, start, stop)
    elif (start := max(start, owner.updated)) < stop:
        count = max(1, math.ceil((stop - start) / limit))
        length = -((start - stop) // (count * CUT_ELEMENTS)) * CUT_ELEMENTS
        cuts = {*range(start, stop, length), stop, min(max(start, owner.decayed), stop)}
        yield from (Segment(staged, *span) for span in pairwise(sorted(cuts)))
