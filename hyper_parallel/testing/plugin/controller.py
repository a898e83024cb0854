"""Keep worlds warm, and run marked tests on them."""

import functools
import gc
import itertools
from collections import defaultdict
from pathlib import Path

import pytest

from hyper_parallel.testing import report
from hyper_parallel.testing.options import Options
from hyper_parallel.testing.plugin import _pytest, fresh, reports, worker
from hyper_parallel.testing.plugin.marker import Plan, marker_of, plan
from hyper_parallel.testing.ranks import coverage, devices, launch
from hyper_parallel.testing.ranks.job import Job, Outcome
from hyper_parallel.testing.ranks.pool import Pool
from hyper_parallel.testing.ranks.runtime import install
from hyper_parallel.testing.ranks.supervisor import run_job

# Worlds stay warm while they have at most this many ranks in all.
_WARM_RANKS = 32


class Controller:
    def __init__(self, session: pytest.Session, options: Options) -> None:
        self._session, self._options = session, options
        self._directory = _pytest.base_temp(session.config) / "ranks"
        self._numbers = itertools.count()
        self._warm: dict[int, Pool] = {}
        self._plans: dict[pytest.Item, Plan | ValueError] = {}
        self._successors: dict[pytest.Item, pytest.Item] = {}
        self._tests_of_size: defaultdict[int, list[pytest.Item]] = defaultdict(list)
        for item in filter(marker_of, session.items):
            try:
                chosen = self._plans[item] = plan(item, options)
            except ValueError as error:
                self._plans[item] = error
                continue
            if not chosen.options.isolate and not chosen.skip:
                self._tests_of_size[chosen.size].append(item)
        for tests in self._tests_of_size.values():
            self._successors.update(itertools.pairwise(tests))
        # torch's objects stay for good, and walking them would slow every later collection.
        gc.freeze()
        self._template = None
        if launch.can_fork(options, autograd_has_run=False):
            prepare = functools.partial(
                install, options.backend, options.device_type, options.target
            )
            self._template = launch.Template(functools.partial(worker.serve, session), prepare)

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
        phases = self._run(item, nextitem)
        try:
            # An ordinary test before this one may have left its module's fixtures up.
            _pytest.tear_down_to(self._session, nextitem)
            self.between_tests(nextitem)
        except (Exception, pytest.fail.Exception):
            phases[-1] = reports.from_current_exception(item, "teardown")
        return phases

    def _run(self, item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
        chosen = self._plans[item]
        if isinstance(chosen, ValueError):
            return reports.not_run(item, f"bad ranks marker: {chosen}")
        try:
            skipped = _pytest.evaluate_skip_marks(item)
            if reason := (skipped.reason if skipped else chosen.skip):
                return reports.skipped(item, reason)
            devices.check(chosen.options, chosen.size)
            pool = self._pool_for(item, chosen)
            outcome = self._run_on(pool, item, chosen, nextitem)
        except devices.TooFewDevices as shortage:
            if self._options.require:
                return reports.failed(item, f"--ranks-require: {shortage}")
            return reports.skipped(item, str(shortage), ranks_shortage=str(shortage))
        except (MemoryError, OSError) as error:
            return reports.not_run(item, f"cannot start {chosen.size} ranks: {error}")
        except pytest.fail.Exception as failure:
            return reports.not_run(item, str(failure))
        phases = reports.merge(item, chosen, outcome, pool.seats)
        if self._options.report:
            decisive = next((phase for phase in phases if not phase.passed), phases[0])
            trace = outcome.trace(
                item.nodeid, decisive.outcome, chosen.options, decisive.longreprtext
            )
            report.save_trace(Path(self._options.report), trace)
        return phases

    def _run_on(
        self, pool: Pool, item: pytest.Item, chosen: Plan, nextitem: pytest.Item | None
    ) -> Outcome:
        successor = self._successors.get(item) if nextitem else None
        task = worker.Task(item.nodeid, successor.nodeid if successor else None)
        debug = self._session.config.getoption("usepdb", False)
        job = Job(task, chosen.options, self._new_directory(), last=not successor, debug=debug)
        outcome = None
        try:
            outcome = run_job(pool, job)
        finally:
            if outcome is not None and outcome.reusable:
                self._warm[pool.size] = pool
            else:
                pool.close()
        return outcome

    def _new_directory(self) -> Path:
        return self._directory / str(next(self._numbers))

    def _pool_for(self, item: pytest.Item, chosen: Plan) -> Pool:
        size, options = chosen.size, chosen.options
        if not options.isolate and size in self._warm:
            return self._warm.pop(size)
        if devices.needed(options, size) > devices.held():
            self._retire(keep=0)
        elif not options.isolate:
            self._retire(keep=max(_WARM_RANKS - size, _WARM_RANKS // 2))
        launcher: launch.Launcher | None = self._template
        if launcher is None:
            alone = options.isolate or item not in self._successors
            tests = [item] if alone else self._tests_of_size[size]
            files = list(dict.fromkeys(str(test.path) for test in tests))
            program = fresh.program(self._session.config, files)
            launcher = launch.Interpreters(program, devices.acquire(options, size))
        return Pool(launcher, size, options, self._new_directory())

    def between_tests(self, nextitem: pytest.Item | None) -> None:
        if nextitem is None or devices.wanted_elsewhere():
            try:
                self._retire(keep=0)
            finally:
                devices.release()

    def _retire(self, keep: int) -> None:
        """End the worlds that were used longest ago, letting them tear their fixtures down."""
        while sum(self._warm) > keep:
            pool = self._warm.pop(next(iter(self._warm)))
            try:
                job = Job(worker.Task(None, None), self._options, self._new_directory(), last=True)
                outcome = run_job(pool, job)
            finally:
                pool.close()
            if outcome.kind:
                cause = outcome.finding or outcome.results[outcome.ranks[0]].leftover_error
                pytest.fail(
                    f"while {pool.size} warm ranks tore down their fixtures: {cause}", False
                )

    def close(self) -> None:
        try:
            self._retire(keep=0)
        except pytest.fail.Exception:
            pass  # Worlds are left only if the session was cut short, and that has its own cause.
        finally:
            for pool in self._warm.values():
                pool.close()
            if self._template is not None:
                self._template.close()
            devices.release()
            coverage.save()
