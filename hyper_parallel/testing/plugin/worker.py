"""The plugin's part in a rank: run pytest's own setup, call and teardown, and collect reports."""

import builtins
import contextlib
import pickle
import sys
import traceback
import warnings
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pytest

from hyper_parallel.testing.options import RunningTest
from hyper_parallel.testing.plugin import _pytest, lockstep
from hyper_parallel.testing.plugin.debugger import Debugger
from hyper_parallel.testing.plugin.session import RanksSession
from hyper_parallel.testing.ranks.job import Job
from hyper_parallel.testing.ranks.launch import Seat
from hyper_parallel.testing.ranks.link import Stranded
from hyper_parallel.testing.ranks.runtime import Rank
from hyper_parallel.testing.source import Site, raised_at, summarise

# Whatever listens to these in a rank would print, or write files, a second time.
_REPORTING_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
)


class Task(NamedTuple):
    """A test, and the one that these ranks will probably run next. No test means: tear down."""

    nodeid: str | None
    successor: str | None


class Cause(NamedTuple):
    """Ranks with equal causes are folded. Only a message's first line counts."""

    when: str
    site: Site
    message: str


class RankWarning(NamedTuple):
    module: str
    category: str
    text: str
    file: str
    line: int

    def rebuild(self) -> warnings.WarningMessage:
        category = getattr(sys.modules.get(self.module, builtins), self.category, None)
        category = category or type(self.category, (Warning,), {"__module__": "builtins"})
        return warnings.WarningMessage(self.text, category, self.file, self.line)


@dataclass
class RankResult:
    phases: dict[str, dict[str, Any]] = field(default_factory=dict)
    cause: Cause | None = None
    sections: list[tuple[str, str]] = field(default_factory=list)
    properties: list[tuple[str, object]] = field(default_factory=list)
    warnings: list[RankWarning] = field(default_factory=list)
    # An exception outside the test's three phases.
    leftover_error: str | None = None
    exit: tuple[str, int | None] | None = None


def serve(session: pytest.Session, seat: Seat) -> None:
    config = session.config
    if config.pluginmanager.has_plugin(RanksSession.NAME):
        config.pluginmanager.unregister(name=RanksSession.NAME)
    for name in _REPORTING_HOOKS:
        _pytest.silence(config, name)
    _pytest.capture_into(config, seat.file("stdout"), seat.file("stderr"))
    _pytest.set_base_temp(config, seat.file("rank"))
    rank = Rank(seat)
    worker = Worker(session, rank)
    config.pluginmanager.register(worker, "ranks-worker")
    rank.serve(worker.execute, worker.leave)


def _travels(value: object) -> bool:
    """A conftest may hang anything on a report."""
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


class Worker:
    def __init__(self, session: pytest.Session, rank: Rank) -> None:
        self._session, self._config, self._rank = session, session.config, rank
        self._items = {item.nodeid: item for item in session.items}
        self._result = RankResult()
        self._debugger = Debugger(session.config, rank)

    def execute(self, job: Job) -> RankResult:
        result = self._result = RankResult()
        try:
            self._run(job.task)
        except (pytest.exit.Exception, KeyboardInterrupt) as request:
            result.exit = (
                getattr(request, "msg", "interrupted"),
                getattr(request, "returncode", None),
            )
            self._rank.fail(request)
        except BaseException as error:
            if self._rank.fail(error):
                result.leftover_error = traceback.format_exc()
        return result

    def _run(self, task: Task) -> None:
        if task.nodeid is not None and task.nodeid not in self._items:
            raise LookupError(
                f"this rank's own collection has no {task.nodeid}; test ids must be the same in "
                "every process"
            )
        item = self._items.get(task.nodeid or "")
        # Under xdist, the last test's guess at its successor may have been wrong.
        _pytest.tear_down_to(self._session, item)
        if item is None:
            return
        world = self._rank.world
        world.test = RunningTest(item.path, item.name, item.nodeid)
        if _pytest.restore_method_name(item):
            item.cls.world = world  # type: ignore[attr-defined]
            _pytest.before_unittest_tear_down(item, self._own_failure)
        with lockstep.for_hypothesis(item, self._rank):
            successor = self._items.get(task.successor or "")
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=successor)

    def leave(self) -> None:
        """The test has its result, so an error in the fixtures that are left changes nothing."""
        with contextlib.suppress(BaseException):
            _pytest.tear_down_to(self._session, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        if fixturedef.scope == "function" or fixturedef.argname == "world":
            return (yield)
        with self._rank.outliving_the_test():
            return (yield)

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        """This runs before pytest formats a failure, which is slow, so the peers hear at once."""
        if call.when != "setup":
            self._rank.link.interruptible = False
        if call.excinfo is None:
            return
        error = call.excinfo.value
        own = self._own_failure(error)
        if own is error and not self._rank.link.stopped:
            return
        if own is None and call.when == "teardown":
            call.excinfo = None
            return
        if own is None:
            try:
                raise Stranded from None  # Nobody will read it, and this one formats quickly.
            except Stranded:
                call.excinfo = pytest.ExceptionInfo.from_current()
            return
        if own is not error:
            call.excinfo = pytest.ExceptionInfo.from_exception(own)
        if self._result.cause is None and not isinstance(own, pytest.skip.Exception):
            self._result.cause = Cause(call.when, raised_at(own), summarise(own).split("\n")[0])

    def _own_failure(self, error: BaseException) -> BaseException | None:
        """The exception to report for this rank, or None if the failure is another's."""
        if isinstance(error, pytest.skip.Exception):
            self._rank.ending = "skipped the test"
            return error
        # One rank's expected failure excuses the others' success.
        if isinstance(error, pytest.fail.Exception) and str(error) == "Unexpected success":
            return error
        return self._rank.fail(lockstep.unwrap(error))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        result, when = self._result, str(report.when)
        result.sections = report.sections or result.sections
        result.properties = [
            (name, value if isinstance(value, str | int | float | None) else str(value))
            for name, value in report.user_properties
        ]
        if type(report) is not pytest.TestReport and not report.failed:
            return  # A subtest matters only if it fails.
        if when in result.phases:
            return
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        data = {key: value for key, value in data.items() if _travels(value)}
        result.phases[when] = data | {
            "$report_type": "TestReport",
            "user_properties": [],
            "sections": [],
        }

    def pytest_exception_interact(
        self, node: Any, call: pytest.CallInfo[None], report: Any
    ) -> None:
        if call.excinfo is None or call.excinfo.errisinstance(Stranded):
            return
        self._debugger.post_mortem(node, call, report)
        if call.when != "teardown":
            # On a real backend the teardown may hang, and this rank then be killed.
            self._rank.link.tell("result", self._result)

    def pytest_warning_recorded(self, warning_message: Any) -> None:
        category, text = warning_message.category, str(warning_message.message)
        where = warning_message.filename, warning_message.lineno
        self._result.warnings.append(
            RankWarning(category.__module__, category.__name__, text, *where)
        )
