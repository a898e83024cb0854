"""Carry what coverage.py measures in the ranks into the controller's own data.

So `coverage run` and `--cov` need no set-up, ranks leave no files, and a rank that is killed
loses only the test that it was running.
"""

import sys
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

# The lines or arcs that ran, by context and file.
Measured = dict[tuple[str | None, str], set[Any]]

_received: Measured = defaultdict(set)


def _current() -> Any:
    module = sys.modules.get("coverage")
    return module.Coverage.current() if module else None


def settings() -> str | None:
    """The running measurement's configuration, for a fresh interpreter."""
    current = _current()
    return current.config.serialize() if current else None


def start(serialized: str | None) -> None:
    if serialized is not None and _current() is None:
        import coverage
        from coverage.control import CONFIG_DATA_PREFIX

        measurement = coverage.Coverage(config_file=CONFIG_DATA_PREFIX + serialized)
        measurement.set_option("run:disable_warnings", ["already-imported"])
        measurement.start()


class Recorder:
    """In a rank, it stands in for the data file."""

    def __init__(self, rank: int) -> None:
        self._seen: Measured = defaultdict(set)
        self._new: Measured = {}
        self._context: str | None = None
        current = _current()
        self._collector: Any = None
        if current:
            self._collector = current._collector
            current._auto_save = False
            static = self._collector.static_context
            for inherited in self._collector.data.values():
                inherited.clear()
            self._collector.use_data(self, "|".join(filter(None, (static, f"rank {rank}"))))

    def take(self) -> Measured:
        if self._collector is not None:
            self._collector.flush_data()
        new, self._new = self._new, {}
        return new

    def set_context(self, context: str | None) -> None:
        self._context = context

    def add_lines(self, files: Mapping[str, Collection[Any]]) -> None:
        for file, items in files.items():
            key = (self._context, file)
            if new := set(items) - self._seen[key]:
                self._seen[key] |= new
                self._new.setdefault(key, set()).update(new)

    add_arcs = add_lines

    def add_file_tracers(self, tracers: Mapping[str, str]) -> None:
        """Files that a coverage plugin traces are recorded as plain files."""


def receive(measured: Measured) -> None:
    for key, items in measured.items():
        _received[key] |= items


def save() -> None:
    """Add what was received to the running measurement."""
    current = _current()
    by_context: dict[str | None, dict[str, set[Any]]] = defaultdict(dict)
    while _received:
        (context, file), items = _received.popitem()
        by_context[context][file] = items
    if current is None or not by_context:
        return
    data = current._collector.covdata
    own_context = data._current_context
    for context, files in by_context.items():
        data.set_context(context)
        (data.add_arcs if current._collector.branch else data.add_lines)(files)
    data.set_context(own_context)
