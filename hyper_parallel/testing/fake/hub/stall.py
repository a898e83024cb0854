"""Explain why no rank can go on."""

from collections.abc import Iterable, Iterator, Mapping

from hyper_parallel.testing.fake.hub.agreement import agreed_so_far, disagreement
from hyper_parallel.testing.fake.hub.matcher import Entry, Meeting
from hyper_parallel.testing.findings import Evidence, Finding, name_ranks
from hyper_parallel.testing.source import Site


def explain_stall(
    entries: Iterable[Entry], waits: Mapping[int, Entry], ended: Mapping[int, str]
) -> Finding:
    """`entries` are all the unmatched ones; `ended` says what each rank outside `waits` did."""
    ordered = sorted(entries, key=lambda entry: (entry.rank, entry.number))
    meetings = list({op.meeting: None for entry in ordered for op in entry.ops})
    meetings = [meeting for meeting in meetings if not meeting.matched]
    for meeting in meetings:
        # A later call may differ only because an earlier one is missing.
        if meeting.at_head == len(meeting.ops) and (finding := disagreement(meeting)):
            return finding
    return _crossing(meetings) or _deadlock(meetings, waits, ended)


def waiting(entry: Entry) -> Iterator[Evidence]:
    """The calls that hold a rank up."""
    site = entry.waited_at
    ops = [op for op in entry.ops if not op.meeting.matched]
    for op in ops:
        yield op.evidence("waiting in " if site else "finished, with no partner for its ")
    if site and all(site != op.request.site for op in ops):
        yield Evidence(entry.rank, "  and waits for that at", Site(*site))
    if entry.queue[0] is not entry:
        for op in entry.queue[0].ops:
            if not op.meeting.matched:
                yield op.evidence("  which is queued behind ")


def _crossing(meetings: list[Meeting]) -> Finding | None:
    """Find meetings that lack no partner, and that only the order of their queues holds back."""
    circle = {meeting for meeting in meetings if meeting.full and not meeting.refused}
    while held_by_others := {m for m in circle if not circle.issuperset(_ahead_of(m))}:
        circle -= held_by_others
    if not circle:
        return None
    heads = {ahead for meeting in circle for ahead in _ahead_of(meeting)}
    ops = sorted(
        (op for meeting in heads for op in meeting.ops), key=lambda op: (op.rank, op.entry.number)
    )
    return Finding(
        "unportable",
        f"crossing sends and receives hang on {ops[0].entry.group.rules.name}",
        [op.evidence("" if op.entry.queue[0] is op.entry else "then ") for op in ops],
        [
            "Each call holds its stream until it is matched, so the calls behind it never start.",
            "Put crossing sends and receives in one batch_isend_irecv.",
        ],
    )


def _ahead_of(meeting: Meeting) -> Iterator[Meeting]:
    for op in meeting.ops:
        head = op.entry.queue[0]
        if head is not op.entry:
            yield from (other.meeting for other in head.ops if not other.meeting.matched)


def _deadlock(
    meetings: list[Meeting], waits: Mapping[int, Entry], ended: Mapping[int, str]
) -> Finding:
    evidence = [line for rank in sorted(waits) for line in waiting(waits[rank])]
    evidence += [Evidence(rank, ended[rank]) for rank in sorted(ended)]
    notes = [
        f"{agreed_so_far(meeting.group)} Only {name_ranks(op.rank for op in meeting.ops)} "
        f"made call {meeting.index} on {meeting.group.label}.".lstrip()
        for meeting in meetings
        if meeting.index and meeting.at_head and not meeting.full
    ]
    count = f"{len(waits)} rank{'s' if len(waits) > 1 else ''}"
    return Finding("deadlock", f"{count} can never continue", evidence, notes)
