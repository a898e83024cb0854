"""Post a rank's calls to the hub, and deliver their results no sooner than they are waited for."""

from __future__ import annotations

import threading
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hyper_parallel.testing import _torch
from hyper_parallel.testing.calls import Call
from hyper_parallel.testing.fake.arena import Arena, Region
from hyper_parallel.testing.fake.rank import buffers
from hyper_parallel.testing.fake.rank.arguments import lacking, make_request
from hyper_parallel.testing.fake.rank.ownership import Claim, Ownership
from hyper_parallel.testing.fake.rank.poison import poison
from hyper_parallel.testing.fake.rank.threads import others_rest
from hyper_parallel.testing.fake.rank.work import Work
from hyper_parallel.testing.fake.request import P2P, Piece, Request, queue_of
from hyper_parallel.testing.fake.rules import Rules
from hyper_parallel.testing.findings import Evidence, Finding
from hyper_parallel.testing.ranks.link import Link
from hyper_parallel.testing.sanitize.sanitizer import Sanitizer
from hyper_parallel.testing.source import Site

# Up to this many bytes for the whole group, data travels inside the messages.
_INLINE_BYTES = 2**14
# How long other threads must rest before a rank counts as blocked.
_REST_SECONDS = 0.05


@dataclass(eq=False)
class FakeGroup:
    """`key` is the same on every rank. A warm group made calls before this test."""

    key: str
    ranks: tuple[int, ...]
    rules: Rules
    warm: bool = False


@dataclass(eq=False, slots=True)
class Pending:
    """A call or batch, from when it is made until its results are in the user's buffers."""

    group: FakeGroup
    calls: list[Call]
    is_p2p: bool = False
    number: int | None = None
    queue: Hashable = None
    targets: list[Sequence[Tensor]] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    work: Work | None = None
    token: Any = None
    pieces: list[list[Piece]] | None = None
    source: int | None = None
    lent: bool = False
    delivered: bool = False


class Engine:
    """One rank's communication during one test."""

    def __init__(self, rank: int, link: Link, arena: Arena, sanitizer: Sanitizer | None) -> None:
        self._rank = rank
        self._link = link
        self._arena = arena
        self._region = Region(arena, rank)
        self._sanitizer = sanitizer
        self._lock = threading.RLock()
        self._waiting_threads: set[int] = set()
        self._count = 0
        self._pending: dict[int, Pending] = {}
        self._queues: defaultdict[Hashable, deque[Pending]] = defaultdict(deque)
        self._read: list[int] = []
        self.used: set[FakeGroup] = set()
        self.ownership = Ownership(rank)

    def issue(self, pending: Pending, batched: bool, blocking: bool) -> None:
        __tracebackhide__ = True
        self._link.check_running()
        group, calls = pending.group, pending.calls
        parts = [
            (call, part, self._request(call, part, group)) for call in calls for part in call.parts
        ]
        if not parts:
            pending.delivered = True
            return
        first = parts[0][2]
        pending.is_p2p = first.kind in P2P
        pending.queue = queue_of(group.key, first, batched)
        if self.ownership.claims:
            for call, _, request in parts:
                self._check_free(pending, call, request)
        with self._lock:
            if self._sanitizer is not None:
                reads = [tensor for call in calls for tensor in call.inputs]
                writes = [tensor for call in calls for tensor in call.outputs]
                name = "batch_isend_irecv" if len(calls) > 1 else first.name(group.ranks)
                queue = pending.queue if group.rules.streams else object()
                pending.token = self._sanitizer.posted(queue, name, calls[0].site, reads, writes)
            operations = [
                (tuple(request), self._stage(part[0], len(group.ranks)))
                for _, part, request in parts
            ]
            if blocking:
                pending.targets = [part[1] for _, part, _ in parts]
            else:
                self._claim(pending, parts, operations)
            pending.number = self._count = self._count + 1
            self._pending[pending.number] = pending
            if group.rules.streams:
                self._queues[pending.queue].append(pending)
            if group not in self.used:
                self.used.add(group)
                self._link.tell("group", group.key, group.ranks, group.rules.name, group.warm)
            at_once = blocking and threading.active_count() == 1
            read, self._read = self._read, []
            message = ("post", pending.number, group.key, batched, at_once, operations, read)
            if at_once:
                self._exchange(*message)
            else:
                self._link.tell(*message)
        if blocking:
            self.wait(pending, calls[0].site)

    def wait(self, pending: Pending, site: Site | None) -> None:
        """Block until `pending` is matched, then deliver it and all before it in its queue."""
        __tracebackhide__ = True
        if pending.number is None:  # Inside a batch, which has not begun yet.
            return
        if pending.pieces is None:
            self._await(pending, site)
        with self._lock:
            if not pending.delivered:
                is_barrier = pending.calls[0].kind == "barrier"
                self._deliver_through(pending, site)
                if is_barrier:
                    self._after_barrier(pending, site)
            if self._sanitizer is not None:
                self._sanitizer.waited(pending.token)

    def poll(self, pending: Pending, site: Site) -> bool:
        if pending.pieces is None and pending.number is not None:
            with self._lock:
                self._exchange("poll")
            if pending.pieces is None:
                time.sleep(1e-4)  # A loop that polls must leave the cores to the other ranks.
                return False
        self.wait(pending, site)
        if self._sanitizer is not None:
            self._sanitizer.completed(pending.token)
        return pending.delivered

    def drain(self) -> None:
        """Finish what was never waited for."""
        for pending in list(self._pending.values()):
            self.wait(pending, None)

    def _request(self, call: Call, part: Any, group: FakeGroup) -> Request:
        __tracebackhide__ = True
        request = make_request(call, part, group.ranks, group.rules)
        if lack := lacking(call, part, request, group.rules):
            evidence = Evidence(self._rank, request.describe(group.ranks), call.site)
            self._link.report(Finding("unportable", f"{group.rules.name} {lack}", [evidence]))
        return request

    def _check_free(self, pending: Pending, call: Call, request: Request) -> None:
        """A call may take over a buffer only from one that its own queue runs before it."""
        __tracebackhide__ = True
        for tensors, writes in ((call.inputs, False), (call.outputs, True)):
            for claim in (c for t in tensors for c in self.ownership.conflicts(t, writes)):
                owner = claim.owner
                if (
                    owner is not pending
                    and owner.queue == pending.queue
                    and owner.group.rules.streams
                ):
                    self.wait(owner, call.site)
                    continue
                action = f"handed the buffer to {request.name(pending.group.ranks)}"
                self._link.report(
                    Finding(
                        "in-flight",
                        f"rank {self._rank} gave one buffer to two calls that nothing orders",
                        [claim.what, Evidence(self._rank, action, call.site)],
                        ["Call wait() on the first before making the second."],
                    )
                )

    def _stage(self, inputs: Sequence[Tensor], size: int) -> Piece:
        chunks = [buffers.read(tensor) for tensor in inputs]
        nbytes = sum(map(len, chunks))
        if nbytes * size <= _INLINE_BYTES:
            return b"".join(chunks)
        offset, _ = block = self._region.allocate(nbytes)
        buffers.join_into(self._arena.memory[offset : offset + nbytes], chunks)
        return block

    def _claim(self, pending: Pending, parts: list[Any], operations: list[Any]) -> None:
        for (call, (inputs, outputs), request), (_, data) in zip(parts, operations, strict=True):
            if pending.claims and pending.is_p2p:
                self._check_free(pending, call, request)
            what = Evidence(self._rank, f"started {request.name(pending.group.ranks)}", call.site)
            pending.results += outputs or inputs
            with _torch.no_dispatch():
                targets = [tensor if tensor.is_sparse else tensor.detach() for tensor in outputs]
                sources = [
                    tensor.detach() for tensor in inputs if all(tensor is not o for o in outputs)
                ]
            pending.targets.append(targets)
            claims = [
                Claim(tensor, writes, pending, what)
                for tensors, writes in ((targets, True), (sources, False))
                for tensor in tensors
                if not tensor.is_sparse and tensor.numel()
            ]
            for claim in claims:
                self.ownership.add(claim)
                if claim.writes:
                    poison(claim.tensor)
                elif call.kind == "all_gather" and self.ownership.conflicts(claim.tensor, False):
                    # Gathering in place leaves this rank's own share as it is.
                    buffers.write(claim.tensor, [self._arena.view(data)])
            pending.claims += claims
        for claim in pending.claims:
            claim.seal()

    def _await(self, pending: Pending, site: Site | None) -> None:
        __tracebackhide__ = True
        me = threading.get_ident()
        self._waiting_threads.add(me)
        start = resting_since = time.monotonic()
        try:
            while pending.pieces is None:
                alone = threading.active_count() == 1
                now = time.monotonic()
                if not alone and not others_rest(self._waiting_threads):
                    resting_since = now
                with self._lock:
                    if pending.pieces is not None:
                        break
                    # To block is to tell the hub that this whole rank cannot go on.
                    if alone or now - resting_since > _REST_SECONDS:
                        read, self._read = self._read, []
                        self._exchange(
                            "wait", pending.number, site and tuple(site), not alone, read
                        )
                        resting_since = time.monotonic()
                    else:
                        self._exchange("poll")
                if pending.pieces is None:
                    time.sleep(min((now - start) / 2, 0.005))
        finally:
            self._waiting_threads.discard(me)

    def _exchange(self, *message: Any) -> None:
        __tracebackhide__ = True
        _, notices, freed = self._link.ask(*message)
        for number, pieces, source, lent in notices:
            pending = self._pending[number]
            pending.pieces, pending.source, pending.lent = pieces, source, lent
        for block in freed:
            self._region.free(block)

    def _deliver_through(self, last: Pending, site: Site | None) -> None:
        __tracebackhide__ = True
        if not last.group.rules.streams:
            self._deliver(last, site)
        while not last.delivered:
            self._deliver(self._queues[last.queue].popleft(), site)

    def _after_barrier(self, barrier: Pending, site: Site | None) -> None:
        """A send that its peer took before the barrier is over, whether waited for or not."""
        done = [barrier]
        for pending in list(self._pending.values()):
            if pending.pieces is None or pending.source is not None or not pending.is_p2p:
                continue
            if pending.calls and pending.calls[0].kind == "send" and not any(pending.targets):
                queue = self._queues[pending.queue]
                if not queue or queue[0] is pending:
                    self._deliver_through(pending, site)
                    done.append(pending)
        if self._sanitizer is not None:
            for pending in done:
                self._sanitizer.completed(pending.token)

    def _deliver(self, pending: Pending, site: Site | None) -> None:
        __tracebackhide__ = True
        assert pending.pieces is not None and pending.number is not None
        for claim in pending.claims:
            if finding := self.ownership.misused(claim, site):
                self._link.report(finding)
            self.ownership.remove(claim)
        view = self._arena.view
        for targets, pieces in zip(pending.targets, pending.pieces, strict=True):
            if len(targets) == 1:
                buffers.write(targets[0], [view(piece) for piece in pieces])
            else:
                for target, piece in zip(targets, pieces, strict=True):
                    buffers.write(target, [view(piece)])
        if pending.lent:
            self._read.append(pending.number)
        del self._pending[pending.number]
        for call in pending.calls:
            if call.on_done:
                call.on_done()
        pending.delivered = True
        pending.calls, pending.targets, pending.claims, pending.pieces = [], [], [], []
        pending.work = None
