"""The plugin's part in the pytest process: it sends marked tests to the controller."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from hyper_parallel.testing import options as shared
from hyper_parallel.testing import report
from hyper_parallel.testing.options import Options, RunningTest
from hyper_parallel.testing.plugin.marker import marker_of

if TYPE_CHECKING:
    from hyper_parallel.testing.plugin.controller import Controller


class RanksSession:
    NAME = "ranks-session"

    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._options = options
        self._controller: Controller | None = None
        self._is_worker = hasattr(config, "workerinput")
        self._report_page: Path | None = None
        self._shortages: Counter[str] = Counter()

    def pytest_sessionstart(self) -> None:
        if self._options.report and not self._is_worker:
            try:
                report.start_report(Path(self._options.report))
            except OSError as error:
                raise pytest.UsageError(f"--ranks-report: {error}") from None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        items = getattr(session, "items", [])
        if session.config.option.collectonly or not any(map(marker_of, items)):
            return (yield)
        from hyper_parallel.testing.plugin.controller import Controller

        self._controller = Controller(session, self._options)
        try:
            return (yield)
        finally:
            self._controller.close()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> Any:
        if self._controller is None or marker_of(item) is None:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for phase in self._controller.run(item, nextitem):
            item.ihook.pytest_runtest_logreport(report=phase)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if marker_of(item) is not None:
            pytest.fail("the ranks marker was added too late: add it during collection", False)
        shared.session_test = RunningTest(item.path, item.name, item.nodeid)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, nextitem: pytest.Item | None) -> Generator[None, None, None]:
        try:
            yield
        finally:
            shared.session_test = None
        if self._controller is not None:
            self._controller.between_tests(nextitem)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if shortage := getattr(report, "ranks_shortage", None):
            self._shortages[shortage] += 1

    def pytest_sessionfinish(self) -> None:
        if self._options.report and not self._is_worker:
            self._report_page = report.finish_report(Path(self._options.report))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if count := self._shortages.total():
            title = f"{count} test{'s' if count > 1 else ''} skipped for lack of devices"
            terminalreporter.write_sep("=", title, yellow=True)
            for shortage, tests in self._shortages.items():
                terminalreporter.write_line(f"{tests} skipped: {shortage}")
            terminalreporter.write_line("--ranks-require makes these failures.")
        if self._report_page:
            terminalreporter.write_line(f"Report: {self._report_page}")
