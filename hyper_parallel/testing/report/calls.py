"""Calls in words: which ones a finding points at, and what each rank did up to there."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hyper_parallel.testing.findings import Evidence, spans
from hyper_parallel.testing.pages import human_bytes
from hyper_parallel.testing.report.trace import TestTrace, TracedCall

LISTED_CALLS = 16
CALLS_AFTER_FINDING = 3

# Some of one rank's calls, by their position among all of them.
Lane = dict[int, TracedCall]


class Culprit(NamedTuple):
    """A piece of evidence, and the index of its call. A line that is no call has None.

    `odd` is false for the crowd: what most ranks did, where some did otherwise.
    """

    evidence: Evidence
    position: int | None
    odd: bool


class Row(NamedTuple):
    numbers: str
    kind: str
    text: str
    site: str
    marked: bool


class Listing(NamedTuple):
    ranks: list[int]
    rows: tuple[Row, ...]


def describe(call: TracedCall) -> str:
    """`broadcast from rank 0 on [0-3], 4 KiB of float32`."""
    text = call.kind
    other = call.root if call.peer is None else call.peer
    if other is not None:
        text += f" {'from' if call.kind in ('recv', 'broadcast', 'scatter') else 'to'} rank {other}"
    if call.peer is None:
        text += f" on [{spans(call.ranks)}]"
    if call.nbytes:
        text += f", {human_bytes(call.nbytes)}"
        if call.dtype:
            text += f" of {str(call.dtype).removeprefix('torch.')}"
    return text if call.end is not None else f"{text}, never completed"


def find_culprits(trace: TestTrace) -> list[Culprit]:
    """Match each piece of evidence with its rank's latest call from that line, unfinished first."""
    rows = trace.finding.evidence if trace.finding else []
    by_line, by_action = Counter(e.site for e in rows), Counter(e[1:] for e in rows)
    crowds = [(by_line[e.site], by_action[e[1:]]) for e in rows]
    largest = max(crowds) if len(set(crowds)) > 1 else None
    culprits = []
    for evidence, crowd in zip(rows, crowds, strict=True):
        if 0 <= evidence.rank < len(trace.calls):
            matches = [
                (call.end is None, position)
                for position, call in enumerate(trace.calls[evidence.rank])
                if call.site == evidence.site
            ]
            culprits.append(
                Culprit(evidence, max(matches)[1] if matches else None, crowd != largest)
            )
    return culprits


def last_calls(trace: TestTrace, culprits: Sequence[Culprit]) -> list[Lane]:
    """Each rank's marked calls, and the few up to the last of them or, with none, to its end."""
    lanes = []
    for rank, calls in enumerate(trace.calls):
        marked = {p for evidence, p, _ in culprits if evidence.rank == rank and p is not None}
        stop = min(max(marked, default=len(calls)) + 1 + CALLS_AFTER_FINDING, len(calls))
        shown = sorted(marked.union(range(max(stop - LISTED_CALLS, 0), stop)))
        lanes.append({position: calls[position] for position in shown})
    return lanes


def list_calls(lanes: Sequence[Lane], culprits: Sequence[Culprit]) -> list[Listing]:
    """Ranks that did the same share a listing, and the odd ones lead."""
    marked = {(evidence.rank, position) for evidence, position, _ in culprits}
    odd = {culprit.evidence.rank for culprit in culprits if culprit.odd}
    folded: dict[tuple[Row, ...], list[int]] = {}
    for rank, lane in enumerate(lanes):
        if lane:
            folded.setdefault(_rows(rank, lane, marked), []).append(rank)
    # Ranks that differ only in their groups and peers are no odder than each other.
    alike = Counter(_outline(rows) for rows, ranks in folded.items() for _ in ranks)
    return sorted(
        (Listing(ranks, rows) for rows, ranks in folded.items()),
        key=lambda listing: (
            odd.isdisjoint(listing.ranks),
            not any(row.marked for row in listing.rows),
            alike[_outline(listing.rows)],
            len(listing.ranks),
        ),
    )


def _outline(rows: tuple[Row, ...]) -> tuple[Row, ...]:
    return tuple(row._replace(text="") for row in rows)


def _rows(rank: int, lane: Lane, marked: set[tuple[int, int | None]]) -> tuple[Row, ...]:
    repeats = itertools.groupby(
        lane, lambda p: (lane[p].kind, describe(lane[p]), str(lane[p].site), (rank, p) in marked)
    )
    return tuple(Row(spans(p + 1 for p in positions), *same) for same, positions in repeats)
