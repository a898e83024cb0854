"""Work out which bytes each rank of a matched meeting receives."""

import itertools
from collections.abc import Callable, Sequence

from hyper_parallel.testing.fake.hub.matcher import Meeting, Op
from hyper_parallel.testing.fake.request import Piece


def route(meeting: Meeting, reduce: Callable[[Sequence[Op]], Piece]) -> None:
    """Set each operation's `result`: pieces that fill its outputs from start to end."""
    if not meeting.index:
        send, receive = meeting.send_and_receive()
        receive.result = [send.data]
        return
    by_rank = {op.rank: op for op in meeting.ops}
    ops = [by_rank[rank] for rank in meeting.group.ranks]
    kind, root = ops[0].request.kind, ops[0].request.root
    receivers = [by_rank[root]] if root is not None and kind in ("reduce", "gather") else ops
    if kind in ("all_reduce", "reduce"):
        _give_each(receivers, [reduce(ops)])
    elif kind in ("all_gather", "gather"):
        _give_each(receivers, [op.data for op in ops])
    elif kind == "all_to_all":
        columns = zip(*(_cut(op.data, op) for op in ops), strict=True)
        for op, column in zip(ops, columns, strict=True):
            op.result = column
    elif kind == "reduce_scatter":
        _deal(ops, _cut(reduce(ops), ops[0]))
    elif root is not None:
        source = by_rank[root]
        if kind == "scatter":
            _deal(ops, _cut(source.data, source))
        else:
            _give_each([op for op in ops if op is not source], [source.data])


def _give_each(ops: Sequence[Op], pieces: list[Piece]) -> None:
    for op in ops:
        op.result = pieces


def _deal(ops: Sequence[Op], pieces: list[Piece]) -> None:
    for op, piece in zip(ops, pieces, strict=True):
        op.result = [piece]


def _cut(data: Piece, giver: Op) -> list[Piece]:
    sizes = (count * giver.request.itemsize for count in giver.request.gives)
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    if isinstance(data, bytes):
        return [data[start:end] for start, end in bounds]
    return [(data[0] + start, end - start) for start, end in bounds]
