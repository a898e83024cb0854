"""Add up bytes: by kind, by source line, and from rank to rank."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hyper_parallel.testing.report.trace import TracedCall

LISTED_LINES = 30

Calls = Sequence[Sequence[TracedCall]]


@dataclass
class Volume:
    """A row of a table, summed over all ranks."""

    label: str
    file: str = ""
    calls: int = 0
    nbytes: int = 0
    kinds: list[str] = field(default_factory=list)

    def add(self, calls: int, nbytes: int, kinds: Sequence[str]) -> None:
        self.calls += calls
        self.nbytes += nbytes
        self.kinds = sorted({*self.kinds, *kinds})


def tabulate(calls: Calls) -> tuple[list[Volume], list[Volume]]:
    """The rows by kind and by source line, heaviest first. The lightest lines share a row."""
    kinds: dict[str, Volume] = {}
    sites: dict[tuple[str, int, str], Volume] = {}
    alike = Counter((call.kind, call.site, call.nbytes) for lane in calls for call in lane)
    for (kind, site, nbytes), count in alike.items():
        kinds.setdefault(kind, Volume(kind)).add(count, count * nbytes, [kind])
        sites.setdefault(site, Volume(str(site), site.file)).add(count, count * nbytes, [kind])
    by_kind, by_line = (
        sorted(rows, key=lambda row: (-row.nbytes, -row.calls))
        for rows in (kinds.values(), sites.values())
    )
    if len(by_line) > LISTED_LINES + 1:
        others = Volume(f"{len(by_line) - LISTED_LINES:,} other lines")
        for row in by_line[LISTED_LINES:]:
            others.add(row.calls, row.nbytes, row.kinds)
        by_line[LISTED_LINES:] = [others]
    return by_kind, by_line


def bytes_sent(rank: int, calls: Sequence[TracedCall], size: int) -> list[float]:
    """What `rank` sent to each other rank, if every collective were a direct exchange."""
    totals: Counter[tuple[str, tuple[int, ...], int | None, int | None]] = Counter()
    for call in calls:
        totals[call.kind, tuple(call.ranks), call.peer, call.root] += call.nbytes
    sent = [0.0] * size
    for (kind, group, peer, root), nbytes in totals.items():
        # Each kind's receivers, and the share of the input that each of them gets.
        targets, share = {
            "send": ([peer], 1),
            "reduce": ([root], 1),
            "gather": ([root], 1),
            "broadcast": (group, rank == root),
            "scatter": (group, (rank == root) / len(group)),
            "all_gather": (group, 1),
            "reduce_scatter": (group, 1 / len(group)),
            "all_to_all": (group, 1 / len(group)),
            "all_reduce": (group, 2 / len(group)),  # a reduce-scatter, then an all-gather
        }.get(kind, ((), 0))
        for target in targets:
            # The call under report may be the faulty one, and name a rank that does not exist.
            if target is not None and target != rank and 0 <= target < size:
                sent[target] += nbytes * share
    return sent


class Cell(NamedTuple):
    source: int
    targets: list[int]
    nbytes: float


class Traffic:
    """The rank-to-rank matrix as a picture. Where cells bear no number, equal neighbours merge."""

    def __init__(self, calls: Calls) -> None:
        size = len(calls)
        self.step = max(2, min(56, 448 // size))
        self.side = self.step * size
        self.numbered = size <= 8
        self.labels = range(0, size, math.ceil(size / 16))
        self.cells = [
            cell
            for rank, lane in enumerate(calls)
            for cell in self._row(rank, bytes_sent(rank, lane, size))
        ]
        self.most = max((cell.nbytes for cell in self.cells), default=0)

    def _row(self, source: int, sent: list[float]) -> Iterator[Cell]:
        runs = itertools.groupby(range(len(sent)), lambda to: (sent[to], self.numbered and to))
        return (Cell(source, list(targets), nbytes) for (nbytes, _), targets in runs if nbytes)
