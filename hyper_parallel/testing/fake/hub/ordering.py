"""Faults of order that gloo forgives, and that may hang a backend that runs on streams."""

from collections import defaultdict, deque
from collections.abc import Mapping

from hyper_parallel.testing.fake.hub.matcher import Group, Meeting, Op
from hyper_parallel.testing.findings import Evidence, Finding


class GroupOrder:
    """Replay collectives as if each device ran one at a time. What is left over is a cycle."""

    def __init__(self) -> None:
        self.lines: defaultdict[int, deque[Op]] = defaultdict(deque)
        self._first_in_line: defaultdict[Meeting, int] = defaultdict(int)
        self._passed_over: dict[int, Op] = {}

    def posted(self, op: Op, blocking: bool) -> None:
        # A meeting of blocking calls that are all first in line cannot be part of a cycle.
        if blocking and len(op.entry.ops) == 1 and not self.lines[op.rank]:
            self._passed_over[op.rank] = op
        else:
            self._add(op)

    def matched(self, meeting: Meeting) -> None:
        passed_over = [op for op in meeting.ops if self._passed_over.get(op.rank) is op]
        if len(passed_over) < meeting.needs:
            for op in passed_over:
                self._add(op)

    def _add(self, op: Op) -> None:
        line = self.lines[op.rank]
        line.append(op)
        if len(line) > 1:
            return
        fronts = [op.meeting]
        for meeting in fronts:
            self._first_in_line[meeting] += 1
            if self._first_in_line[meeting] == meeting.needs:
                del self._first_in_line[meeting]
                for member in meeting.ops:
                    line = self.lines[member.rank]
                    line.popleft()
                    if line:
                        fronts.append(line[0].meeting)

    def cycle(self) -> Finding | None:
        """Call this once every collective has been matched."""
        stuck = [rank for rank, line in self.lines.items() if line]
        if not stuck:
            return None
        meeting = self.lines[min(stuck)][0].meeting
        held_back: dict[Meeting, Op] = {}
        while meeting not in held_back:
            late = (op for op in meeting.ops if self.lines[op.rank][0] is not op)
            op = held_back[meeting] = min(late, key=lambda op: op.rank)
            meeting = self.lines[op.rank][0].meeting
        circle = list(held_back.values())[list(held_back).index(meeting) :]
        evidence = []
        for op in sorted(circle, key=lambda op: op.rank):
            evidence += [self.lines[op.rank][0].evidence(), op.evidence("then ")]
        return Finding(
            "unportable",
            f"ranks use groups in different orders, which can hang on {meeting.group.rules.name}",
            evidence,
            ["Issue the collectives of different groups in the same order on every rank."],
        )


def lonely_batch(first_batches: Mapping[Group, Op]) -> Finding | None:
    """A batch sets its group's communicator up, which takes every rank of the group."""
    for group, op in sorted(first_batches.items(), key=lambda item: item[0].key):
        if absent := [rank for rank in group.ranks if rank not in group.posted]:
            return Finding(
                "unportable",
                f"batch_isend_irecv is the first call on {group.label}, so on "
                f"{group.rules.name} every rank of the group must join it",
                [op.evidence(), *(Evidence(rank, "made no call on the group") for rank in absent)],
                ["Make a collective call on the group first, such as a barrier."],
            )
    return None
