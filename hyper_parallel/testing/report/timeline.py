"""Lay out one lane of calls for each rank, in a picture whose size does not grow with the calls."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hyper_parallel.testing.pages import human_seconds
from hyper_parallel.testing.report.calls import Culprit, Lane, describe
from hyper_parallel.testing.report.trace import TracedCall

MOST_SEPARATE_BARS = 1500
NARROWEST_BAR = 2
COLUMN_WIDTH = 5
LABEL_HEIGHT = 11


class Track(NamedTuple):
    rank: int
    top: int
    labelled: bool
    marked: bool


class Bar(NamedTuple):
    kind: str
    unfinished: bool
    path: str
    title: str


class Mark(NamedTuple):
    left: float
    top: int
    width: float
    title: str
    odd: bool


class Timeline:
    """The shapes of the picture, in its own units. There must be at least one call."""

    width = 1000
    # Past the last event there is room for calls that never end, and for marks that have no call.
    _timed_width = 950

    def __init__(self, lanes: Sequence[Lane], culprits: Sequence[Culprit]) -> None:
        everything = [call for lane in lanes for call in lane.values()]
        self._origin = min(call.start for call in everything)
        self._seconds = max(max(c.end or c.start for c in everything) - self._origin, 1e-6)
        self._scale = self._timed_width / self._seconds
        self.lane_height = max(4, min(24, 704 // len(lanes)))
        self.height = self.lane_height * len(lanes)
        self.unfinished = any(call.end is None for call in everything)
        self.merged = len(everything) > MOST_SEPARATE_BARS

        marked = {culprit.evidence.rank for culprit in culprits if culprit.odd}
        stride = math.ceil(LABEL_HEIGHT / self.lane_height)
        self.tracks = [
            Track(rank, rank * self.lane_height, rank % stride == 0, rank in marked)
            for rank in range(len(lanes))
        ]
        draw = self._merged_bars if self.merged else self._separate_bars
        self.bars = [bar for track in self.tracks for bar in draw(track, lanes[track.rank])]
        odd_on_top = sorted(culprits, key=lambda culprit: culprit.odd)
        self.marks = [self._mark(culprit, lanes[culprit.evidence.rank]) for culprit in odd_on_top]

    @property
    def ticks(self) -> list[tuple[float, float]]:
        """Positions and times, at round intervals."""
        decade = 10 ** math.floor(math.log10(self._seconds / 10))
        step = next(decade * m for m in (1, 2, 5, 10) if self._seconds / (decade * m) <= 10.5)
        count = int(self._seconds / step) + 1
        return [(round(n * step * self._scale, 1), n * step) for n in range(count)]

    def _extent(self, call: TracedCall) -> tuple[float, float]:
        left = (call.start - self._origin) * self._scale
        right = self.width if call.end is None else (call.end - self._origin) * self._scale
        return left, max(right - left, NARROWEST_BAR)

    def _box(self, track: Track, left: float, width: float, row: int = 0, rows: int = 1) -> str:
        """One of `rows` stripes, which together fill the middle two thirds of the lane."""
        height = self.lane_height * 2 / 3 / rows
        top = track.top + self.lane_height / 6 + row * height
        return f"M{round(left, 1):g} {round(top, 1):g}h{width:.4g}v{height:.3g}H{round(left, 1):g}"

    def _separate_bars(self, track: Track, lane: Lane) -> Iterator[Bar]:
        # Longest first, so that an asynchronous call does not hide those made meanwhile.
        for position, call in sorted(lane.items(), key=lambda item: -self._extent(item[1])[1]):
            left, width = self._extent(call)
            took = "" if call.end is None else f", {human_seconds(call.end - call.start)}"
            title = f"rank {track.rank}, call {position + 1}: {describe(call)}{took}\n{call.site}"
            # A hairline keeps one call apart from the next.
            yield Bar(call.kind, call.end is None, self._box(track, left, width - 0.5), title)

    def _merged_bars(self, track: Track, lane: Lane) -> Iterator[Bar]:
        """Cut time into columns. The kinds that meet in a column share its height."""
        counts = Counter((call.kind, call.end is None) for call in lane.values())
        occupied = dict.fromkeys(sorted(counts), 0)  # one bit for each column
        for call in lane.values():
            left, width = self._extent(call)
            first, columns = int(left / COLUMN_WIDTH), math.ceil(width / COLUMN_WIDTH)
            occupied[call.kind, call.end is None] |= ((1 << columns) - 1) << first

        paths = dict.fromkeys(occupied, "")
        for present, run in itertools.groupby(
            range(self.width // COLUMN_WIDTH),
            lambda column: [key for key, bits in occupied.items() if bits >> column & 1],
        ):
            first, *rest = run
            extent = first * COLUMN_WIDTH, (1 + len(rest)) * COLUMN_WIDTH
            for row, key in enumerate(present):
                paths[key] += self._box(track, *extent, row, len(present))
        for (kind, unfinished), path in paths.items():
            title = f"rank {track.rank}: {counts[kind, unfinished]:,} of {kind}"
            yield Bar(kind, unfinished, path, title + ", never completed" * unfinished)

    def _mark(self, culprit: Culprit, lane: Lane) -> Mark:
        (rank, action, site), position, odd = culprit
        left, width = (self.width - 12, 10) if position is None else self._extent(lane[position])
        title = f"rank {rank}: {action}\n{site or ''}".rstrip()
        return Mark(round(left - 2, 1), rank * self.lane_height, round(width + 4, 1), title, odd)
