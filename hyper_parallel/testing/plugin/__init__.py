"""The pytest plugin. Loading it imports no torch: the controller does, once a test needs ranks."""

from collections.abc import Generator
from typing import Any

import pytest

from hyper_parallel.testing import options
from hyper_parallel.testing.plugin import marker, settings
from hyper_parallel.testing.plugin.session import RanksSession
from hyper_parallel.testing.world import World, current_world


def pytest_addoption(parser: pytest.Parser) -> None:
    settings.add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marker.HELP)
    outer = options.session_options
    options.session_options = settings.read_options(config)
    config.add_cleanup(lambda: setattr(options, "session_options", outer))
    config.pluginmanager.register(RanksSession(config, options.session_options), RanksSession.NAME)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if report.passed:
        report.result = marker.expand_sizes(report.result)
    return report


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[Any]) -> None:
    """Other plugins' hooks may have added markers."""
    items[:] = marker.expand_sizes(items)


@pytest.fixture(scope="session")
def world() -> World:
    """This rank's view of the test: rank, size, device, mesh(), tmp_path and memory()."""
    __tracebackhide__ = True
    return current_world()
