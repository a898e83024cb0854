import textwrap

import pytest

import hyper_parallel.testing.plugin.controller  # noqa: F401
from hyper_parallel.testing.ranks.launch import preload

# pytester forgets the modules that a run inside it imports, and torch cannot be imported twice.
preload()

HEADER = """\
import os, signal, sys, time, unittest, warnings
import pytest, torch, torch.distributed as dist
"""


@pytest.fixture
def write(pytester, monkeypatch):
    """Write a test module whose own first line is line 3."""
    monkeypatch.setenv("COLUMNS", "200")

    def write(source, name="test_it"):
        text = HEADER + textwrap.dedent(source).lstrip("\n")
        return pytester.makepyfile(**{name: text})

    return write


@pytest.fixture
def run(pytester, write):
    """Run a test module in this process. Return each test's most telling report, by name."""

    def run(source, *options):
        write(source)
        recorder = pytester.inline_run(*options)
        reports = {}
        for report in recorder.getreports("pytest_runtest_logreport"):
            name = report.nodeid.split("::", 1)[1]
            if (
                name not in reports
                or (reports[name].passed and report.when != "teardown")
                or report.failed
            ):
                reports[name] = report
        return reports

    return run
