"""Post a rank's calls to the hub, and deliver their results no sooner than they are waited for."""

import threading
from collections import defaultdict, deque
from collections.abc import Hashable
from time import monotonic, sleep  # By name, since tests patch the module.
from typing import Any

from hyper_parallel.testing.calls import Call
from hyper_parallel.testing.fake.arena import Arena
from hyper_parallel.testing.fake.rank.handover import Handover
from hyper_parallel.testing.fake.rank.ownership import Ownership
from hyper_parallel.testing.fake.rank.pending import Pending
from hyper_parallel.testing.fake.rank.plans import FakeGroup, Plans
from hyper_parallel.testing.fake.rank.staging import Staging
from hyper_parallel.testing.fake.rank.threads import seconds_until_blocked
from hyper_parallel.testing.ranks.link import Link
from hyper_parallel.testing.sanitize.sanitizer import Sanitizer
from hyper_parallel.testing.source import Site

# No rank leaves these before all have entered.
_SYNCHRONISING = ("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all")


class Engine:
    """One rank's communication during one test."""

    def __init__(self, rank: int, link: Link, arena: Arena, sanitizer: Sanitizer | None) -> None:
        self._link = link
        self._staging = Staging(arena, rank)
        self._sanitizer = sanitizer
        self._lock = threading.RLock()
        self._waiting_threads: set[int] = set()
        self._count = 0
        self._pending: dict[int, Pending] = {}
        self._queues: defaultdict[Hashable, deque[Pending]] = defaultdict(deque)
        self._read: list[int] = []
        self.plans = Plans(rank, link)
        self.ownership = Ownership(rank)
        self._handover = Handover(self.ownership, self._staging, link)

    def run(self, call: Call, group: FakeGroup) -> None:
        """Make a blocking call. Most have nothing pending before them, and need no bookkeeping."""
        __tracebackhide__ = True
        if self._pending or self._sanitizer or len(call.parts) != 1 or threading.active_count() > 1:
            self.issue(Pending([call]), group, batched=False, blocking=True)
            return
        ((inputs, outputs),) = call.parts
        plan = self.plans.find(group, (call,), False)
        data = self._staging.copy_out(inputs, len(group.ranks))
        number = self._count = self._count + 1
        read, self._read = self._read, []
        ((_, (pieces,), _, lent),), freed = self._link.ask(
            ("call", number, plan.number, data, read)
        )
        self._staging.copy_in(outputs, pieces)
        if lent:
            self._read.append(number)
        for block in freed:
            self._staging.free(block)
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
                    self._handover.check_free(pending, index, part, self.wait)
            if self._sanitizer is not None:
                reads, writes = ([t for part in parts for t in part[side]] for side in (0, 1))
                queue = plan.queue if group.rules.streams else object()
                site = calls[0].site
                pending.token = self._sanitizer.posted(queue, plan.name, site, reads, writes)
            data = [self._staging.copy_out(inputs, len(group.ranks)) for inputs, _ in parts]
            if blocking:
                pending.targets = [outputs for _, outputs in parts]
            else:
                pending.targets = self._handover.take(pending, parts, data, self.wait)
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
            self._staging.free(block)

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

    def _deliver(self, pending: Pending, site: Site | None) -> None:
        __tracebackhide__ = True
        self._handover.give_back(pending, site)
        for index, pieces in enumerate(pending.pieces or ()):
            self._staging.copy_in(pending.targets[index], pieces)
        if pending.lent:
            self._read.append(pending.number)
        del self._pending[pending.number]
        for call in pending.calls:
            if call.on_done:
                call.on_done()
        pending.delivered = True
        pending.targets = pending.claims = pending.pieces = ()
        pending.calls, pending.work = [], None
