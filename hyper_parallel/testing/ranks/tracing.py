"""Tell the controller of each call: for the report, and to explain a hang on a real backend."""

import itertools
import time

from hyper_parallel.testing.calls import Call
from hyper_parallel.testing.ranks.link import Link
from hyper_parallel.testing.report import TracedCall


class Tracer:
    def __init__(self, link: Link, with_ends: bool, on_fake: bool) -> None:
        self._link = link
        # On the fake backend the call itself is the next message.
        self._announce = link.queue if on_fake else link.tell
        self._with_ends = with_ends
        self._indices = itertools.count()

    def __call__(self, call: Call) -> None:
        ranks, dtype, index = call.ranks, call.dtype, next(self._indices)
        peer, root = (
            ranks[rank] if rank is not None and 0 <= rank < len(ranks) else None
            for rank in (call.peer, call.root)
        )
        name = None if dtype is None else str(dtype).removeprefix("torch.")
        now = time.monotonic()
        traced = TracedCall(call.kind, ranks, call.nbytes, name, peer, root, call.site, now, None)
        self._announce("called", index, traced)
        if self._with_ends:
            call.on_done = lambda: self._link.tell("returned", index, time.monotonic())
