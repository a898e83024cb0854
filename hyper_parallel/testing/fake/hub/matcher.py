"""Decide which operations meet, and when. Pure: no processes, tensors or clocks.

An operation gets its partners when it is posted: a group's n-th collective meets the n-th of
every other rank, and messages pair in order. It is matched once every partner has been posted
and has reached the head of its queue. Neither step depends on which rank came first.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from hyper_parallel.testing.fake.request import P2P, Piece, Request, queue_of
from hyper_parallel.testing.fake.rules import Rules
from hyper_parallel.testing.findings import Evidence
from hyper_parallel.testing.source import Site


@dataclass(eq=False, slots=True)
class Group:
    key: str
    ranks: tuple[int, ...]
    rules: Rules
    label: str
    # How many collectives each rank has posted. A rank that made no call at all is absent.
    posted: dict[int, int] = field(default_factory=dict)
    forming: dict[int, Meeting] = field(default_factory=dict)
    last_agreed: Meeting | None = None


@dataclass(eq=False, slots=True)
class Entry:
    """One place in a queue: a call, or a batch of them. `number` is the rank's name for it."""

    rank: int
    number: int
    group: Group
    queue: deque[Entry]
    unmatched: int
    ops: list[Op]
    # Where its rank waits for it. A rank that has finished, and only drains, has no such place.
    waited_at: tuple[str, int, str] | None = None


@dataclass(eq=False, slots=True)
class Meeting:
    """The operations that complete together. `index` counts a group's collectives from 1."""

    group: Group
    needs: int
    index: int
    ops: list[Op]
    at_head: int = 0
    refused: bool = False
    matched: bool = False
    # Whether all its data came inside the messages. The hub sets this at the match.
    inline: bool = False

    @property
    def full(self) -> bool:
        return len(self.ops) == self.needs

    def send_and_receive(self) -> tuple[Op, Op]:
        first, second = self.ops
        return (first, second) if first.request.kind == "send" else (second, first)


@dataclass(eq=False, slots=True)
class Op:
    rank: int
    entry: Entry
    request: Request
    data: Piece
    meeting: Meeting
    result: Sequence[Piece] = ()

    def evidence(self, before: str = "", after: str = "") -> Evidence:
        description = self.request.describe(self.entry.group.label)
        return Evidence(self.rank, before + description + after, Site(*self.request.site))


class Matcher:
    """`agree` judges each meeting once it is full; one that it refuses is never matched."""

    def __init__(self, agree: Callable[[Meeting], bool]) -> None:
        self._agree = agree
        self._queues: defaultdict[Hashable, deque[Entry]] = defaultdict(deque)
        self._unpaired: defaultdict[Hashable, deque[Op]] = defaultdict(deque)
        self.entries: dict[tuple[int, int], Entry] = {}

    def post(
        self,
        rank: int,
        number: int,
        group: Group,
        batched: bool,
        requests: Sequence[Request],
        data: Sequence[Piece],
    ) -> tuple[Entry, list[Meeting]]:
        """Add an entry. Return it, and the meetings that are now matched, in order."""
        first = requests[0]
        if group.rules.streams or first.kind not in P2P:
            queue = self._queues[rank, queue_of(group.key, first, batched)]
        else:
            queue = deque()
        entry = self.entries[rank, number] = Entry(rank, number, group, queue, len(requests), [])
        for index, request in enumerate(requests):
            if request.kind in P2P:
                op = self._pair(entry, request, data[index])
            else:
                op = Op(rank, entry, request, data[index], self._collective(rank, group))
            meeting = op.meeting
            entry.ops.append(op)
            meeting.ops.append(op)
            if len(meeting.ops) == meeting.needs:
                meeting.refused = not self._agree(meeting)
        queue.append(entry)
        return entry, self._advance(entry) if len(queue) == 1 else []

    def _collective(self, rank: int, group: Group) -> Meeting:
        index = group.posted[rank] = group.posted.get(rank, 0) + 1
        meeting = group.forming.get(index)
        if meeting is None:
            meeting = group.forming[index] = Meeting(group, len(group.ranks), index, [])
        if len(meeting.ops) + 1 == meeting.needs:
            del group.forming[index]
        return meeting

    def _pair(self, entry: Entry, request: Request, data: Piece) -> Op:
        group, sends = entry.group, request.kind == "send"
        group.posted.setdefault(entry.rank, 0)
        source, destination = (entry.rank, request.peer) if sends else (request.peer, entry.rank)
        # Where a receive may take any source, all of a rank's incoming messages share one list.
        channel = (
            group.key,
            destination,
            None if group.rules.any_source else source,
            request.tag if group.rules.tags else None,
        )
        waiting = self._unpaired[channel, not sends]
        for other in waiting:
            sender, wanted = (source, other.request.peer) if sends else (other.rank, source)
            if wanted in (None, sender):
                waiting.remove(other)
                return Op(entry.rank, entry, request, data, other.meeting)
        op = Op(entry.rank, entry, request, data, Meeting(group, 2, 0, []))
        self._unpaired[channel, sends].append(op)
        return op

    def _advance(self, head: Entry) -> list[Meeting]:
        matched = []
        heads = [head]
        for entry in heads:
            for op in entry.ops:
                meeting = op.meeting
                meeting.at_head += 1
                if meeting.at_head == meeting.needs and not meeting.refused:
                    meeting.matched = True
                    matched.append(meeting)
                    self._retire(meeting, heads)
        return matched

    def _retire(self, meeting: Meeting, heads: list[Entry]) -> None:
        if meeting.index:
            meeting.group.last_agreed = meeting
        for op in meeting.ops:
            entry = op.entry
            entry.unmatched -= 1
            if not entry.unmatched:
                del self.entries[entry.rank, entry.number]
                entry.queue.popleft()
                if entry.queue:
                    heads.append(entry.queue[0])
