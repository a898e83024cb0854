"""Compare what the ranks of one meeting asked for."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hyper_parallel.testing.fake.hub.matcher import Group, Meeting, Op
from hyper_parallel.testing.findings import Evidence, Finding, name_ranks
from hyper_parallel.testing.source import Site

_ASPECTS = {
    "kind": "the operation",
    "dtype": "the dtype",
    "shapes": "the shape",
    "reduce_op": "the reduce op",
    "root": "the root",
}


def disagreement(meeting: Meeting) -> Finding | None:
    """What is wrong with a meeting. It need not be full."""
    if not meeting.index:
        return _message_fault(meeting) if meeting.full else None
    first = meeting.ops[0].request
    # Every field up to `dim_order` must agree, and nearly always does.
    if first.kind != "all_to_all" and all(op.request[:8] == first[:8] for op in meeting.ops):
        return None
    ops = sorted(meeting.ops, key=lambda op: op.rank)
    where = f"call {meeting.index} on {meeting.group.label}"
    for name, words in _ASPECTS.items():
        values = {getattr(op.request, name) for op in ops}
        if len(values) > 1 and not (name == "shapes" and _same_but_for_empty(values)):
            sums = name == "reduce_op"
            evidence = [
                op.evidence(after=", SUM" * (sums and op.request.reduce_op == "SUM")) for op in ops
            ]
            notes = [agreed_so_far(meeting.group)]
            return Finding("mismatch", f"ranks disagree on {words} of {where}", evidence, notes)
    return _split_fault(ops, meeting.group, where) or _layout_fault(ops, meeting.group)


def agreed_so_far(group: Group) -> str:
    last = group.last_agreed
    if last is None:
        return ""
    request = min(last.ops, key=lambda op: op.rank).request
    return (
        f"The ranks agreed up to call {last.index} on {group.label} "
        f"({request.kind} at {Site(*request.site).location})."
    )


def _same_but_for_empty(values: set[tuple[tuple[int, ...], ...]]) -> bool:
    return len({tuple(s if math.prod(s) else None for s in shapes) for shapes in values}) == 1


def _split_fault(ops: Sequence[Op], group: Group, where: str) -> Finding | None:
    if ops[0].request.kind != "all_to_all":
        return None
    place = {rank: index for index, rank in enumerate(group.ranks)}
    placed = [(op, place[op.rank]) for op in ops]
    for (giver, source), (taker, destination) in itertools.product(placed, repeat=2):
        given, taken = giver.request.gives[destination], taker.request.takes[source]
        if given != taken:
            evidence = [
                giver.evidence(after=f", sends {given} elements to rank {taker.rank}"),
                taker.evidence(after=f", expects {taken} elements from rank {giver.rank}"),
            ]
            headline = f"ranks disagree on the split sizes of {where}"
            return Finding("mismatch", headline, evidence, [agreed_so_far(group)])
    return None


def _layout_fault(ops: Sequence[Op], group: Group) -> Finding | None:
    if len({op.request.dim_order for op in ops}) == 1:
        return None
    return Finding(
        "unportable",
        f"{group.rules.name} moves memory as it lies, and these tensors lie differently",
        [op.evidence() for op in ops],
        ["A non-contiguous tensor would arrive scrambled. Call .contiguous() on it."],
    )


def _message_fault(meeting: Meeting) -> Finding | None:
    send, receive = meeting.send_and_receive()
    sent, wanted = send.request, receive.request
    if sent.tag != wanted.tag:
        return Finding(
            "unportable",
            f"{meeting.group.rules.name} ignores tags, and would pair the message tagged "
            f"{sent.tag} with the receive tagged {wanted.tag}",
            [send.evidence(), receive.evidence()],
            ["Messages match in order for each pair of ranks. Receive them in the order sent."],
        )
    if sent.dtype != wanted.dtype or math.prod(sent.shapes[0]) != math.prod(wanted.shapes[0]):
        aspect = "dtype" if sent.dtype != wanted.dtype else "shape"
        headline = f"a send and its receive disagree on the {aspect}"
        return Finding("mismatch", headline, [send.evidence(), receive.evidence()])
    return (
        None
        if sent.dim_order == wanted.dim_order
        else _layout_fault([send, receive], meeting.group)
    )


class Creation(NamedTuple):
    """One call of `new_group` or, with no ranks, of `init_process_group`."""

    ranks: tuple[int, ...]
    backend: str | None
    site: Site

    def __str__(self) -> str:
        if not self.ranks:
            return "init_process_group"
        backend = f", backend={self.backend!r}" if self.backend else ""
        return f"new_group({list(self.ranks)}{backend})"


def creation_fault(calls: Sequence[Sequence[Creation]], ended: Mapping[int, str]) -> Finding | None:
    """Compare each rank's calls of `new_group`. Ranks in `ended` will make no more."""
    for index in range(max(map(len, calls))):
        made = {rank: own[index] for rank, own in enumerate(calls) if index < len(own)}
        absent = sorted(rank for rank in ended if rank not in made)
        if len({creation[:2] for creation in made.values()}) == 1 and not absent:
            continue
        evidence = [Evidence(rank, str(creation), creation.site) for rank, creation in made.items()]
        evidence += [Evidence(rank, f"made no such call, and {ended[rank]}") for rank in absent]
        notes = [
            f"The ranks agreed on the {index} groups made before it." if index else "",
            "Every rank, member or not, must call new_group with the same arguments in the same "
            "order.",
        ]
        who = f"{name_ranks(absent)} skipped" if absent else "ranks disagree on"
        return Finding("mismatch", f"{who} the creation of group {index + 1}", evidence, notes)
    return None
