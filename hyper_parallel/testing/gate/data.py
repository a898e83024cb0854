"""Combine the data of every rank and worker in memory, under the names of the files in the tree.

The data files are only read. Rewriting them would make old data look new to the next run.
"""

import functools
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from coverage import Coverage, CoverageData, CoverageException
from coverage.data import combinable_files
from coverage.files import PathAliases

from hyper_parallel.testing.gate.errors import CannotJudge
from hyper_parallel.testing.gate.git import INSTALLED
from hyper_parallel.testing.gate.sources import import_root

MEASURE_AGAIN = "Delete any old data files, run `coverage run -m pytest`, then the gate again."


def fresh_data_files(
    data_file: str, sources: Sequence[Path], tests: Collection[Path]
) -> tuple[list[Path], int]:
    """The files written since the code last changed, and the number of older ones."""
    found = map(Path, {os.path.abspath(data_file), *combinable_files(data_file)})
    # A process that was killed as it began to save leaves an empty file.
    files = sorted(path for path in found if path.is_file() and path.stat().st_size)
    if not files:
        raise CannotJudge(
            f"there is no coverage data at {Path(data_file).resolve()}.", MEASURE_AGAIN
        )
    newest = max(sources, key=_modified)
    fresh = [path for path in files if _modified(path) >= _modified(newest)]
    if not fresh:
        raise CannotJudge(
            f"the coverage data is older than the source: {os.path.relpath(newest)} changed "
            "after the tests ran, so the data is stale.",
            MEASURE_AGAIN,
        )
    # Data from before a test's edit still fits the source, but a later run supersedes it.
    edited = max(map(_modified, tests), default=0)
    fresh = [path for path in fresh if _modified(path) >= edited] or fresh
    return fresh, len(files) - len(fresh)


def combine(
    coverage: Coverage, data_files: Sequence[Path], files: Sequence[Path], sources: Sequence[Path]
) -> None:
    """Load `data_files` into `coverage`. A source file that they lack counts as never run."""
    locate = functools.cache(_Locator(coverage, files, sources).locate)
    # Those names are final. The reports must neither map them again nor shorten them.
    coverage.set_option("paths", {})
    coverage.set_option("run:relative_files", False)
    coverage.set_option("run:source", None)
    data = coverage.get_data()
    for path in data_files:
        part = CoverageData(str(path))
        try:
            part.read()
            # Located beforehand: an error raised inside `update` would lose its message.
            names = {name: locate(name) for name in part.measured_files()}
            data.update(part, map_path=names.__getitem__)
        except CoverageException as error:
            raise CannotJudge(f"cannot use {path.name}: {error}.", MEASURE_AGAIN) from error
    measured = data.measured_files()
    if measured.isdisjoint(map(str, files)):
        raise CannotJudge(
            "there is no coverage data for any file of this checkout"
            + (f", only for others such as {min(measured)}." if measured else "."),
            "Check coverage.py's source setting. If the tests ran elsewhere, set its [paths].",
        )
    if not data.has_arcs():
        data.add_lines({})  # data in which nothing ran has no kind yet, and refuses new files
    data.touch_files([str(path) for path in sources if str(path) not in measured])


class _Locator:
    """Finds the file in the tree of which a measured file is a copy."""

    def __init__(self, coverage: Coverage, files: Sequence[Path], sources: Sequence[Path]) -> None:
        self._files = set(files)
        self._sources_by_name: dict[str, list[Path]] = {}
        for path in sources:
            self._sources_by_name.setdefault(path.name, []).append(path)
        self._aliases = PathAliases(relative=coverage.config.relative_files)
        for canonical, *patterns in coverage.config.paths.values():
            for pattern in patterns:
                self._aliases.add(pattern, canonical)

    def locate(self, measured: str) -> str:
        copy = Path(measured).resolve()
        aliased = Path(self._aliases.map(measured)).resolve()
        namesakes = self._sources_by_name.get(copy.name, [])
        originals = []
        if aliased in namesakes:
            originals = [aliased]
        elif aliased not in self._files and (installed := INSTALLED.fullmatch(copy.as_posix())):
            originals = [path for path in namesakes if import_root(path, installed[1])]
        if not originals or copy in originals:
            return str(aliased)
        if copy.exists():
            lines = copy.read_bytes().splitlines()
            same = [path for path in originals if path.read_bytes().splitlines() == lines]
            if not same:
                raise CannotJudge(
                    f"the tests ran {copy}, which differs from {os.path.relpath(originals[0])}.",
                    f"Install the project again. {MEASURE_AGAIN}",
                )
            originals = same
        return str(originals[0])


def _modified(path: Path) -> int:
    return path.stat().st_mtime_ns
