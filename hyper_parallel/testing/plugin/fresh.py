"""A rank in a fresh interpreter: it starts pytest as the user did, and collects for itself."""

import functools
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from hyper_parallel.testing.plugin.session import RanksSession
from hyper_parallel.testing.ranks.launch import Program, Seat, flush_output


def program(config: pytest.Config, files: list[str]) -> Program:
    arguments = [str(argument) for argument in config.invocation_params.args]
    if hasattr(config.option, "no_cov"):
        arguments.insert(0, "--no-cov")  # It would erase the controller's data.
    return functools.partial(_start, config.invocation_params.dir, arguments, files)


def _start(directory: Path, arguments: list[str], files: list[str], seat: Seat) -> None:
    os.chdir(directory)
    status = pytest.main(arguments, plugins=[_FreshRank(seat, files)])
    raise RuntimeError(f"pytest did not start in rank {seat.rank}: {status!r}")


class _FreshRank:
    def __init__(self, seat: Seat, files: list[str]) -> None:
        self._seat, self._files = seat, files

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        overrides = {
            "numprocesses": 0,
            "cacheclear": False,
            "log_file": os.devnull,
            "pyargs": False,
        }
        vars(config.option).update(overrides)
        config.args = self._files
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.pluginmanager.unregister(name=RanksSession.NAME)
        self._terminal = config.pluginmanager.unregister(name="terminalreporter")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        from hyper_parallel.testing.plugin import worker

        if self._terminal is not None:
            session.config.pluginmanager.register(self._terminal, "terminalreporter")
        worker.serve(session, self._seat)
        # The session's end is for the controller to report.
        flush_output()
        os._exit(0)
