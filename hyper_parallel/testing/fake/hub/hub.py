"""The fake network of one test: it takes the ranks' messages, and answers those that wait.

A rank hears of its matched calls only when it asks. So the hub never writes to a rank that is
not reading, and always knows which ranks are blocked.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hyper_parallel.testing.fake.arena import Arena
from hyper_parallel.testing.fake.hub.agreement import Creation, creation_fault, disagreement
from hyper_parallel.testing.fake.hub.matcher import Entry, Group, Matcher, Meeting, Op
from hyper_parallel.testing.fake.hub.ordering import GroupOrder, lonely_batch
from hyper_parallel.testing.fake.hub.reduction import reduce_into
from hyper_parallel.testing.fake.hub.replay import Plan, Replays
from hyper_parallel.testing.fake.hub.routing import route
from hyper_parallel.testing.fake.hub.stall import explain_stall, waiting
from hyper_parallel.testing.fake.request import Piece, Request
from hyper_parallel.testing.fake.rules import RULES
from hyper_parallel.testing.findings import Evidence, Finding


@dataclass(slots=True)
class _Loan:
    """The arena blocks of one meeting, which go back to their owners after the last reader."""

    blocks: Sequence[tuple[int, Piece]]
    readers: int


class Hub:
    def __init__(
        self, size: int, arena: Arena, send: Callable[[int, Any], None], ended: Mapping[int, str]
    ) -> None:
        """`ended` is kept up to date by the caller: the ranks that make no more calls, and why."""
        self._ended = ended
        self._arena = arena
        self._send = send
        self._matcher = Matcher(self._agree)
        self._order = GroupOrder()
        self._replays = Replays(self._post_now)
        self._groups: dict[str, Group] = {}
        self._plans: dict[tuple[int, int], Plan] = {}
        self._cold: set[Group] = set()
        self._first_batches: dict[Group, Op] = {}
        self._creations: list[list[Creation]] = [[] for _ in range(size)]
        self._created: list[Creation] = []
        self._notices: list[list[Any]] = [[] for _ in range(size)]
        self._freed: list[list[Piece]] = [[] for _ in range(size)]
        self._loans: dict[tuple[int, int], list[_Loan]] = {}
        self._wakes_at_any: set[int] = set()
        self._refused: list[Meeting] = []
        self.waits: dict[int, Entry] = {}
        self.has_fault = False
        self.handlers: dict[str, Callable[..., None]] = {
            "group": self._declare,
            "plan": self._plan,
            "created": self._create,
            "call": self._call,
            "post": self._post,
            "wait": self._wait,
            "poll": self._poll,
            "wake": self._wake,
        }

    def finding(self, stalled: bool) -> Finding | None:
        """The fault to report. `stalled` says that every rank is in `waits` or in `ended`."""
        self._replays.release_all()
        if finding := creation_fault(self._creations, {}):
            return finding
        if self._refused:
            return disagreement(min(self._refused, key=_position))
        if not stalled:
            return None
        if not self.waits:
            late = creation_fault(self._creations, self._ended) or self._order.cycle()
            return late or lonely_batch(self._first_batches)
        return explain_stall(self._matcher.entries.values(), self.waits, self._ended)

    def waiting(self) -> list[Evidence]:
        self._replays.release_all()
        return [line for rank in sorted(self.waits) for line in waiting(self.waits[rank])]

    def _declare(
        self, rank: int, key: str, ranks: tuple[int, ...], rules: str, label: str, warm: bool
    ) -> None:
        if key not in self._groups:
            group = self._groups[key] = Group(key, ranks, RULES[rules], label)
            if not warm:
                self._cold.add(group)

    def _create(self, rank: int, creation: Creation) -> None:
        index = len(self._creations[rank])
        self._creations[rank].append(creation)
        if index == len(self._created):
            self._created.append(creation)
        self.has_fault |= creation[:2] != self._created[index][:2]

    def _agree(self, meeting: Meeting) -> bool:
        if disagreement(meeting) is None:
            return True
        self._refused.append(meeting)
        self.has_fault = True
        return False

    def _plan(self, rank: int, number: int, key: str, batched: bool, requests: list[Any]) -> None:
        plan = Plan(self._groups[key], batched, list(map(Request._make, requests)))
        self._plans[rank, number] = plan

    def _call(self, rank: int, number: int, plan_number: int, data: Piece, read: list[int]) -> None:
        """One blocking operation, from a rank that has nothing else pending."""
        if read:
            self._return_loans(rank, read)
        plan = self._plans[rank, plan_number]
        op = plan.precedent
        if op is None or not op.meeting.inline or plan.group.forming or self._order.lines[rank]:
            self._post_now(rank, number, plan, True, [data])
            return
        self.waits[rank] = op.entry
        if meeting := self._replays.hold(plan, op, number, data):
            route(meeting, self._reduce)
            for op in meeting.ops:
                del self.waits[op.rank]
                self._send(op.rank, (((op.entry.number, (op.result,), None, False),), ()))

    def _post(
        self, rank: int, number: int, plan: int, blocking: bool, data: list[Piece], read: list[int]
    ) -> None:
        if read:
            self._return_loans(rank, read)
        self._post_now(rank, number, self._plans[rank, plan], blocking, data)

    def _post_now(
        self, rank: int, number: int, plan: Plan, blocking: bool, data: list[Piece]
    ) -> None:
        group, batched, requests = plan.group, plan.batched, plan.requests
        if group in self._replays.held:
            self._replays.release(group)
        entry, matched = self._matcher.post(rank, number, group, batched, requests, data)
        if blocking:
            entry.waited_at = requests[0].site
            self.waits[rank] = entry
            if entry.ops[0].meeting.index and len(entry.ops) == 1:
                plan.precedent = entry.ops[0]
        if group.rules.streams:
            for op in entry.ops:
                if op.meeting.index:
                    self._order.posted(op, blocking)
                elif batched and group in self._cold:
                    first = self._first_batches.setdefault(group, op)
                    self._first_batches[group] = op if op.rank < first.rank else first
        if matched:
            self._complete(matched)

    def _complete(self, matched: list[Meeting]) -> None:
        finished: dict[Entry, None] = {}
        for meeting in matched:
            if meeting.index:
                self._order.matched(meeting)
            meeting.inline = all(type(op.data) is bytes for op in meeting.ops)
            route(meeting, self._reduce)
            if not meeting.inline:
                self._lend(meeting)
            for op in meeting.ops:
                if not op.entry.unmatched:
                    finished[op.entry] = None
        for entry in finished:
            self._notify(entry)

    def _reduce(self, ops: Sequence[Op]) -> Piece:
        first, view = ops[0], self._arena.view
        total = bytearray(first.data) if isinstance(first.data, bytes) else view(first.data)
        others = [view(op.data) for op in ops[1:]]
        reduce_into(total, others, first.request.dtype, str(first.request.reduce_op))
        if isinstance(total, bytearray):
            return bytes(total)
        for op in ops[1:]:
            self._freed[op.rank].append(op.data)
            op.data = b""
        return first.data

    def _lend(self, meeting: Meeting) -> None:
        blocks = [(op.rank, op.data) for op in meeting.ops if not isinstance(op.data, bytes)]
        readers = [op for op in meeting.ops if op.result] or meeting.ops
        loan = _Loan(blocks, len(readers))
        for op in readers:
            self._loans.setdefault((op.rank, op.entry.number), []).append(loan)

    def _return_loans(self, rank: int, read: list[int]) -> None:
        for number in read:
            for loan in self._loans.pop((rank, number)):
                loan.readers -= 1
                if not loan.readers:
                    for owner, block in loan.blocks:
                        self._freed[owner].append(block)

    def _notify(self, entry: Entry) -> None:
        rank, first = entry.rank, entry.ops[0]
        source = None
        if first.request.kind == "recv":
            source = first.meeting.send_and_receive()[0].rank
        lent = (rank, entry.number) in self._loans
        self._notices[rank].append((entry.number, [op.result for op in entry.ops], source, lent))
        wait = self.waits.get(rank)
        if wait is not None and (wait is entry or rank in self._wakes_at_any):
            self._end_wait(rank)

    def _wake(self, rank: int) -> None:
        if rank in self._wakes_at_any:
            self._end_wait(rank)

    def _end_wait(self, rank: int) -> None:
        del self.waits[rank]
        self._wakes_at_any.discard(rank)
        self._reply(rank)

    def _wait(self, rank: int, number: int, site: Any, at_any: bool, read: list[int]) -> None:
        self._return_loans(rank, read)
        entry = self._matcher.entries.get((rank, number))
        if entry is None or (at_any and self._notices[rank]):
            self._reply(rank)
            return
        entry.waited_at = site
        self.waits[rank] = entry
        if at_any:
            self._wakes_at_any.add(rank)

    def _poll(self, rank: int, number: int = 0, site: Any = None) -> None:
        """To poll for a call whose partner has finished is to wait for ever."""
        entry = self._matcher.entries.get((rank, number))
        if entry is not None and any(map(self._is_abandoned, entry.ops)):
            self._wait(rank, number, site, False, [])
        else:
            self._reply(rank)

    def _is_abandoned(self, op: Op) -> bool:
        meeting = op.meeting
        partners = meeting.group.ranks if meeting.index else [op.request.peer]
        absent = set(partners) - {member.rank for member in meeting.ops}
        draining = {rank for rank, entry in self.waits.items() if entry.waited_at is None}
        return any(rank in self._ended or rank in draining for rank in absent)

    def _reply(self, rank: int) -> None:
        self._send(rank, (self._notices[rank], self._freed[rank]))
        self._notices[rank], self._freed[rank] = [], []


def _position(meeting: Meeting) -> tuple[int, int]:
    """Put first the meeting that came first for its ranks, whatever order the hub heard it in."""
    return min((op.entry.number, op.rank) for op in meeting.ops)
