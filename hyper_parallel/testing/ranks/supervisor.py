"""Watch the ranks through one job, and decide what its first cause of failure was."""

import signal
import time
from collections.abc import Callable
from typing import Any

from hyper_parallel.testing.fake.hub.hub import Hub
from hyper_parallel.testing.findings import Evidence, Finding, fold_findings
from hyper_parallel.testing.ranks import coverage, remains
from hyper_parallel.testing.ranks.job import Job, Outcome
from hyper_parallel.testing.ranks.link import STACK_SIGNAL, STOP_SIGNAL
from hyper_parallel.testing.ranks.patience import Patience
from hyper_parallel.testing.ranks.pool import Pool
from hyper_parallel.testing.ranks.prompts import Prompts
from hyper_parallel.testing.report import TracedCall

_TICK_SECONDS = 0.03
_START_SECONDS = 600
_UNWIND_SECONDS = 2


def run_job(pool: Pool, job: Job) -> Outcome:
    """Close the pool afterwards unless the outcome says that it is reusable."""
    try:
        return _Supervisor(pool, job).run()
    except BaseException:
        pool.note_descendants()
        raise


class _Supervisor:
    def __init__(self, pool: Pool, job: Job) -> None:
        self._pool, self._job, self._size = pool, job, pool.size
        self._outcome = Outcome()
        self._begun: set[int] = set()
        self._deadline = time.monotonic() + _START_SECONDS
        # Ranks that will make no more calls, and what they did. Some are still unwinding.
        self._ended: dict[int, str] = {}
        self._hub = Hub(pool.size, pool.arena, pool.send, self._ended)
        self._gone: set[int] = set()
        self._errors: dict[int, str] = {}
        self._findings: dict[int, Finding] = {}
        self._deaths: dict[int, int] = {}
        self._votes: dict[int, str] = {}
        self._calls: list[dict[int, TracedCall]] = [{} for _ in range(pool.size)]
        self._patience: Patience | None = None
        self._next_look = 0.0
        self._stopping = False
        self._prompts = Prompts(pool.send)
        self._handlers: dict[str, Callable[..., None]] = {
            **self._hub.handlers,
            "prompt": self._prompts.ask,
            "prompt_left": self._prompts.leave,
            **{name[4:]: getattr(self, name) for name in dir(type(self)) if name[:4] == "_on_"},
        }

    def run(self) -> Outcome:
        start = time.monotonic()
        for rank in range(self._size):
            self._pool.send(rank, self._job)
        timed_out = self._watch()
        hub_finding = self._hub.finding(self._all_still())
        deaths = self._deaths and remains.died(self._pool.seats, self._deaths, self._hub.waiting())
        timeout = self._time_out() if timed_out else None
        if self._votes and not timed_out and not hub_finding:
            evidence = [Evidence(rank, did) for rank, did in sorted(self._ended.items())]
            hub_finding = Finding("deadlock", "some ranks left the examples early", evidence)
        if deaths or timeout or hub_finding or self._findings or self._errors:
            self._stop_all()
            self._decide(deaths or None, hub_finding or timeout)
        self._pool.arena.trim()
        self._outcome.duration = time.monotonic() - start
        self._outcome.calls = [list(own.values()) for own in self._calls]
        return self._outcome

    def _pump(self) -> None:
        handlers = self._handlers
        for rank, message in self._pool.receive(_TICK_SECONDS):
            handlers[message[0]](rank, *message[1:])

    def _watch(self) -> bool:
        """Serve the ranks until all are done, or the rest are not worth waiting for."""
        hub = self._hub
        while len(self._gone) < self._size:
            self._pump()
            if self._prompts.used and self._prompts.pass_on(hub.waits, self._gone):
                continue
            if self._job.debug and any(r not in self._outcome.results for r in self._errors):
                continue
            lone_failure = self._votes and "failed" in self._votes.values()
            if lone_failure or hub.has_fault or self._errors or self._findings or self._deaths:
                if self._all_still() or self._out_of_patience():
                    if not lone_failure:
                        return False
                    self._dismiss_failed_voters()
            elif (hub.waits or self._votes) and self._all_still():
                return False
            if time.monotonic() > self._deadline and not self._prompts.used:
                return True
        return False

    def _all_still(self) -> bool:
        waits, ended = self._hub.waits, self._ended
        return len(waits) + len(ended) >= self._size and len(waits.keys() | ended) == self._size

    def _running(self) -> list[int]:
        return [r for r in range(self._size) if r not in self._ended and r not in self._hub.waits]

    def _out_of_patience(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _TICK_SECONDS
        self._patience = self._patience or Patience()
        return self._patience.is_over(self._pool.pids[rank] for rank in self._running())

    def _time_out(self) -> Finding:
        running = self._running() or sorted(set(range(self._size)) - self._gone)
        for rank in running:
            if rank in self._begun:
                self._pool.signal(rank, STACK_SIGNAL)
        waiting = self._hub.waiting()
        dumps = [self._pool.seats[rank].file("stacks") for rank in running if rank in self._begun]
        for _ in range(40):
            written = all(dump.stat().st_size for dump in dumps)
            time.sleep(_TICK_SECONDS)
            if written:
                break
        seconds = self._job.options.timeout
        return remains.timed_out(self._pool.seats, running, seconds, waiting, self._calls)

    def _stop_all(self) -> None:
        """Unwind every rank, so that fixtures are torn down and output and coverage arrive."""
        pool, results = self._pool, self._outcome.results
        self._stopping, self._outcome.reusable = True, False
        self._handlers.update(dict.fromkeys(self._hub.handlers, lambda *_: None))
        pool.note_descendants()
        running = self._running()
        for rank in range(self._size):
            if rank in self._gone and self._job.options.backend != "fake":
                pool.signal(rank, signal.SIGKILL)  # This frees the peers that wait for it.
            elif rank not in self._begun:
                pool.signal(rank, signal.SIGKILL)
            elif rank not in self._gone:
                pool.send(rank, "stop")
                if rank in running:
                    pool.signal(rank, STOP_SIGNAL)
        last_news, news = time.monotonic(), 0
        latest = last_news + self._job.options.timeout
        while len(self._gone) < self._size:
            self._pump()
            now = time.monotonic()
            # A rank is never cut off while it writes its own failure out.
            explaining = any(r not in results and r not in self._gone for r in self._errors)
            if news != len(self._gone) or (explaining and now < latest):
                last_news, news = now, len(self._gone)
            if now - last_news > _UNWIND_SECONDS:
                return

    def _decide(self, deaths: Finding | None, last_resort: Finding | None) -> None:
        """A rank's own finding or exception comes before whatever it then did to its peers."""
        outcome = self._outcome
        errors = sorted(rank for rank in self._errors if outcome.results.get(rank) is not None)
        if deaths:
            outcome.finding, outcome.ranks = deaths, sorted(self._deaths)
        elif self._findings:
            outcome.finding, outcome.ranks = fold_findings(self._findings)
        elif errors:
            own = [rank for rank in errors if self._errors[rank] == "error"]
            outcome.kind, outcome.ranks = ("error", own) if own else ("divergence", errors)
            return
        else:
            outcome.finding = last_resort or Finding("died", "a rank failed, and never said why")
            outcome.ranks = sorted({line.rank for line in outcome.finding.evidence})
        outcome.kind = outcome.finding.kind

    def _on_several(self, rank: int, messages: list[tuple[Any, ...]]) -> None:
        for name, *arguments in messages:
            self._handlers[name](rank, *arguments)

    def _on_death(self, rank: int) -> None:
        code = self._pool.reap(rank)
        if code == 0 and self._job.own_group:  # A script may leave by os._exit(0).
            self._ended.setdefault(rank, "exited")
        elif rank not in self._gone and not self._stopping and rank not in self._outcome.results:
            self._deaths[rank] = code
        self._hub.waits.pop(rank, None)
        self._ended.setdefault(rank, "died")
        self._gone.add(rank)
        self._outcome.reusable = False

    def _on_begun(self, rank: int) -> None:
        self._begun.add(rank)
        if len(self._begun) == self._size:
            self._deadline = time.monotonic() + self._job.options.timeout

    def _on_failed(self, rank: int, kind: str) -> None:
        self._errors[rank] = kind
        self._ended[rank] = "failed"

    def _on_finding(self, rank: int, finding: Finding) -> None:
        if not self._stopping:
            self._findings[rank] = finding
        self._ended[rank] = "failed"

    def _on_result(self, rank: int, result: Any) -> None:
        self._outcome.results[rank] = result

    def _on_finished(
        self, rank: int, ending: str, result: Any, reusable: bool, measured: coverage.Measured
    ) -> None:
        self._outcome.results.setdefault(rank, result)
        self._outcome.reusable &= reusable
        self._ended.setdefault(rank, ending)
        self._gone.add(rank)
        coverage.receive(measured)

    def _on_called(self, rank: int, index: int, call: TracedCall) -> None:
        self._calls[rank][index] = call
        if not self._job.options.report:
            self._calls[rank].pop(index - remains.LAST_CALLS, None)

    def _on_returned(self, rank: int, index: int, end: float) -> None:
        if index in self._calls[rank]:
            self._calls[rank][index] = self._calls[rank][index]._replace(end=end)

    def _on_vote(self, rank: int, vote: str) -> None:
        """Ranks that run a test many times, as under Hypothesis, compare each run's result."""
        self._votes[rank] = vote
        self._ended[rank] = "finished the example"
        if len(self._votes) == self._size:
            votes, self._votes, self._patience = set(self._votes.values()), {}, None
            for voter in range(self._size):
                del self._ended[voter]
                self._pool.send(voter, votes)

    def _dismiss_failed_voters(self) -> None:
        """The others will never vote, so these fail for real."""
        for rank in [rank for rank, vote in self._votes.items() if vote == "failed"]:
            del self._votes[rank], self._ended[rank]
            self._pool.send(rank, set())
        self._patience = None
