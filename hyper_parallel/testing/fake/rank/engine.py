"""Post a rank's calls to the hub, and deliver their results no sooner than they are waited for."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from time import monotonic, sleep  # By name, since tests patch the module.
from typing import Any

from torch import Tensor

from hyper_parallel.testing import _torch
from hyper_parallel.testing.calls import Call
from hyper_parallel.testing.fake.arena import Arena, Region
from hyper_parallel.testing.fake.rank import buffers
from hyper_parallel.testing.fake.rank.ownership import Claim, Ownership
from hyper_parallel.testing.fake.rank.plans import FakeGroup, Plan, Plans
from hyper_parallel.testing.fake.rank.threads import seconds_until_blocked
from hyper_parallel.testing.fake.request import Piece
from hyper_parallel.testing.findings import Evidence, Finding
from hyper_parallel.testing.ranks.link import Link
from hyper_parallel.testing.sanitize.sanitizer import Sanitizer
from hyper_parallel.testing.source import Site

# Up to this many bytes for the whole group, data travels inside the messages.
_INLINE_BYTES = 2**14
# No rank leaves these before all have entered.
_SYNCHRONISING = ("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all")


class Pending:
    """A call or batch, from when it is made until its results are in the user's buffers."""

    plan: Plan
    number = 0  # Until it is posted.
    # For each operation, where its result goes and, once it is matched, what that is.
    targets: Sequence[Sequence[Tensor]] = ()
    pieces: Sequence[Sequence[Piece]] | None = None
    claims: Sequence[Claim] = ()
    results: Sequence[Tensor] = ()
    # Its handle, which C++ alone may be holding.
    work: Any = None
    token: Any = None
    source: int | None = None
    lent = delivered = False

    def __init__(self, calls: list[Call]) -> None:
        self.calls = calls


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
        self.plans = Plans(rank, link)
        self.ownership = Ownership(rank)

    def run(self, call: Call, group: FakeGroup) -> None:
        """Make a blocking call. Most have nothing pending before them, and need no bookkeeping."""
        __tracebackhide__ = True
        if self._pending or self._sanitizer or len(call.parts) != 1 or threading.active_count() > 1:
            self.issue(Pending([call]), group, batched=False, blocking=True)
            return
        ((inputs, outputs),) = call.parts
        plan = self.plans.find(group, (call,), False)
        data = self._stage(inputs, len(group.ranks))
        number = self._count = self._count + 1
        read, self._read = self._read, []
        ((_, (pieces,), _, lent),), freed = self._link.ask(
            ("call", number, plan.number, data, read)
        )
        self._write(outputs, pieces)
        if lent:
            self._read.append(number)
        for block in freed:
            self._region.free(block)
        if call.on_done:
            call.on_done()

    def issue(self, pending: Pending, group: FakeGroup, batched: bool, blocking: bool) -> None:
        __tracebackhide__ = True
        self._link.check_running()
        calls = pending.calls
        parts = calls[0].parts if len(calls) == 1 else [p for call in calls for p in call.parts]
        if not parts:
            pending.delivered = True
            return
        if self._waiting_threads:
            self._link.tell("wake")  # One of them may have said that this rank cannot go on.
        with self._lock:
            plan = pending.plan = self.plans.find(group, calls, batched)
            if self.ownership.claims:
                for index, part in enumerate(parts):
                    self._check_free(pending, index, *part)
            if self._sanitizer is not None:
                reads, writes = ([t for part in parts for t in part[side]] for side in (0, 1))
                queue = plan.queue if group.rules.streams else object()
                site = calls[0].site
                pending.token = self._sanitizer.posted(queue, plan.name, site, reads, writes)
            data, targets = [], []
            for inputs, outputs in parts:
                data.append(self._stage(inputs, len(group.ranks)) if inputs else b"")
                targets.append(outputs)
            pending.targets = targets if blocking else self._claim(pending, parts, data)
            number = pending.number = self._count = self._count + 1
            self._pending[number] = pending
            read, self._read = self._read, []
            if blocking and threading.active_count() == 1:
                self._exchange(("post", number, plan.number, True, data, read))
            else:
                self._link.tell("post", number, plan.number, False, data, read)
            if group.rules.streams:
                self._queues[plan.queue].append(pending)
        if blocking:
            self.wait(pending, calls[0].site)

    def wait(self, pending: Pending, site: Site | None) -> None:
        """Block until `pending` is matched, then deliver it and all before it in its queue."""
        __tracebackhide__ = True
        if not pending.number:  # Inside a batch, which has not begun yet.
            return
        if pending.pieces is None:
            self._await(pending, site)
        with self._lock:
            if not pending.delivered:
                call = pending.calls[0]
                self._deliver_through(pending, site)
                if call.kind == "barrier" or (call.blocking and call.kind in _SYNCHRONISING):
                    self._retire_sends(pending, site)
            if self._sanitizer is not None:
                self._sanitizer.waited(pending.token)

    def poll(self, pending: Pending, site: Site) -> bool:
        if pending.pieces is None and pending.number:
            with self._lock:
                self._exchange(("poll", pending.number, tuple(site)))
            if pending.pieces is None:
                sleep(1e-4)  # A loop that polls must leave the cores to the other ranks.
                return False
        self.complete(pending, site)
        return pending.delivered

    def complete(self, pending: Pending, site: Site) -> None:
        """Wait on the host, where `wait` holds only the current stream."""
        __tracebackhide__ = True
        self.wait(pending, site)
        if self._sanitizer is not None:
            self._sanitizer.completed(pending.token)

    def synchronize(self, site: Site) -> None:
        __tracebackhide__ = True
        for pending in list(self._pending.values()):
            if pending.plan.group.rules.streams:
                self.complete(pending, site)

    def drain(self) -> None:
        """Finish what was never waited for."""
        for pending in list(self._pending.values()):
            self.wait(pending, None)

    def _check_free(
        self, pending: Pending, index: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        """A call may take over a buffer only from one that its own queue runs before it."""
        __tracebackhide__ = True
        plan = pending.plan
        site = plan.started[index].site
        for tensors, writes in ((inputs, False), (outputs, True)):
            for tensor in tensors:
                for claim in self.ownership.conflicts(tensor, writes):
                    owner = claim.owner
                    in_order = owner.plan.queue == plan.queue and plan.group.rules.streams
                    if in_order and owner is not pending:
                        self.wait(owner, site)
                        continue
                    handed = Evidence(self._rank, f"handed the buffer to {plan.names[index]}", site)
                    headline = f"rank {self._rank} gave one buffer to two calls that nothing orders"
                    remedy = "Call wait() on the first before making the second."
                    self._link.report(
                        Finding("in-flight", headline, [claim.what, handed], [remedy])
                    )

    def _stage(self, inputs: Sequence[Tensor], size: int) -> Piece:
        if len(inputs) == 1 and len(only := buffers.read(inputs[0])) * size <= _INLINE_BYTES:
            return only.tobytes()
        chunks = [only] if len(inputs) == 1 else list(map(buffers.read, inputs))
        nbytes = sum(map(len, chunks))
        if nbytes * size <= _INLINE_BYTES:
            return b"".join(chunks)
        offset, _ = block = self._region.allocate(nbytes)
        buffers.join_into(self._arena.memory[offset : offset + nbytes], chunks)
        return block

    def _claim(self, pending: Pending, parts: list[Any], data: list[Piece]) -> list[list[Tensor]]:
        """Take the buffers over, and return where each operation's result is to go."""
        plan, ownership = pending.plan, self.ownership
        claims: list[Claim] = []
        results: list[Tensor] = []
        targets = []
        for index, (inputs, outputs) in enumerate(parts):
            if (
                claims
                and plan.is_p2p
                and any(ownership.conflicts(t, True) for t in (*inputs, *outputs))
            ):
                if _torch.inside_pipelining_warm_up():  # Its messages share one dummy buffer.
                    targets.append(outputs)
                    continue
                self._check_free(pending, index, inputs, outputs)
            what = plan.started[index]
            results += outputs or inputs
            with _torch.no_dispatch():
                targets.append([t if t.is_sparse else t.detach() for t in outputs])
                sources = [] if inputs is outputs else [t.detach() for t in inputs]
            for target in targets[-1]:
                if not target.is_sparse and target.numel():
                    claims.append(ownership.claim(target, True, pending, what))
            for source in sources:
                if source.is_sparse or not source.numel():
                    continue
                if plan.requests[index].kind == "all_gather":
                    # Gathering in place leaves this rank's own share as it is.
                    for around in ownership.conflicts(source, writes=False):
                        buffers.write(source, [self._arena.view(data[index])])
                        around.note_contents()
                claims.append(ownership.claim(source, False, pending, what))
        pending.claims, pending.results = claims, results
        return targets

    def _await(self, pending: Pending, site: Site | None) -> None:
        __tracebackhide__ = True
        if threading.active_count() == 1:
            self._block(pending, site, at_any=False)
            return
        me = threading.get_ident()
        self._waiting_threads.add(me)
        start = resting_since = monotonic()
        last_needed = 0.0
        try:
            while pending.pieces is None:
                now, needed = monotonic(), seconds_until_blocked(self._waiting_threads)
                if needed != last_needed:
                    resting_since, last_needed = now, needed
                if now - resting_since > needed:
                    self._block(pending, site, at_any=True)
                    resting_since = monotonic()
                else:
                    with self._lock:
                        self._exchange(("poll",))
                if pending.pieces is None:
                    sleep(min((now - start) / 2, 0.005))
        finally:
            self._waiting_threads.discard(me)

    def _block(self, pending: Pending, site: Site | None, at_any: bool) -> None:
        """Tell the hub that this whole rank cannot go on."""
        __tracebackhide__ = True
        with self._lock:
            read, self._read = self._read, []
            self._exchange(("wait", pending.number, site and tuple(site), at_any, read))

    def _exchange(self, message: tuple[Any, ...]) -> None:
        __tracebackhide__ = True
        notices, freed = self._link.ask(message)
        for number, pieces, source, lent in notices:
            pending = self._pending[number]
            pending.pieces, pending.source, pending.lent = pieces, source, lent
        for block in freed:
            self._region.free(block)

    def _deliver_through(self, last: Pending, site: Site | None) -> None:
        __tracebackhide__ = True
        if not last.plan.group.rules.streams:
            self._deliver(last, site)
        while not last.delivered:
            self._deliver(self._queues[last.plan.queue].popleft(), site)

    def _retire_sends(self, collective: Pending, site: Site | None) -> None:
        """A send that its peer took before this collective is over, whether waited for or not."""
        done, ranks = [collective], collective.plan.group.ranks
        for pending in list(self._pending.values()):
            plan = pending.plan
            if pending.pieces is None or any(
                r.kind != "send" or r.peer not in ranks for r in plan.requests
            ):
                continue
            if not plan.group.rules.streams or self._queues[plan.queue][0] is pending:
                self._deliver_through(pending, site)
                done.append(pending)
        if self._sanitizer is not None:
            # Only a barrier holds the host.
            on_host = collective.plan.requests[0].kind == "barrier"
            for pending in done:
                (self._sanitizer.completed if on_host else self._sanitizer.waited)(pending.token)

    def _write(self, targets: Sequence[Tensor], pieces: Sequence[Piece]) -> None:
        if len(targets) == 1:
            buffers.write(targets[0], list(map(self._arena.view, pieces)))
        elif targets:
            for target, piece in zip(targets, pieces, strict=True):
                buffers.write(target, [self._arena.view(piece)])

    def _deliver(self, pending: Pending, site: Site | None) -> None:
        __tracebackhide__ = True
        for claim in pending.claims:
            if finding := self.ownership.misused(claim, site):
                self._link.report(finding)
            self.ownership.release(claim, site)
        for index, pieces in enumerate(pending.pieces or ()):
            self._write(pending.targets[index], pieces)
        if pending.lent:
            self._read.append(pending.number)
        del self._pending[pending.number]
        for call in pending.calls:
            if call.on_done:
                call.on_done()
        pending.delivered = True
        pending.targets = pending.claims = pending.pieces = ()
        pending.calls, pending.work = [], None
