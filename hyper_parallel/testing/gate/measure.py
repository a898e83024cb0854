"""Lay the combined data over the changed lines, file by file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from coverage import Coverage, FileReporter
from coverage.python import PythonFileReporter
from coverage.types import TMorf

_RANK_CONTEXT = re.compile(r"(?:^|\|)rank (\d+)(?=\||$)")


class ParsingOnce(Coverage):
    """The verdict, the XML and the HTML would otherwise each parse the whole source."""

    def __init__(self) -> None:
        super().__init__(data_file=None)
        self._reporters: dict[TMorf, FileReporter] = {}

    def _get_file_reporter(self, morf: TMorf) -> FileReporter:
        if morf not in self._reporters:
            self._reporters[morf] = super()._get_file_reporter(morf)
        return self._reporters[morf]


class Score(NamedTuple):
    covered: int
    measured: int

    @property
    def percent(self) -> float:
        return 100 * self.covered / self.measured if self.measured else 100.0


def add_scores(scores: Iterable[Score]) -> Score:
    return Score(*map(sum, zip(Score(0, 0), *scores, strict=True)))


@dataclass(frozen=True)
class ChangedFile:
    """The changed part of one file. A statement goes by the number of its first line."""

    name: str
    text: list[str]
    changed: set[int]
    statements: set[int]
    missing: set[int]
    partial: set[int]  # missing only in that a branch was never taken
    excluded: set[int]
    ranks: dict[int, list[int]]

    @property
    def score(self) -> Score:
        return Score(len(self.statements - self.missing), len(self.statements))


def measure_file(
    coverage: Coverage, path: Path, name: str, changed: set[int] | None, branch: bool
) -> tuple[Score, ChangedFile | None]:
    """The score of the whole file and, if it changed, the details of the change."""
    _, statements, excluded, never_ran, _ = coverage.analysis2(str(path))
    branches = coverage.branch_stats(str(path)) if branch else {}
    whole = add_scores(
        [Score(len(statements) - len(never_ran), len(statements))]
        + [Score(taken, exits) for exits, taken in branches.values()]
    )
    if changed is None:
        return whole, None

    source = PythonFileReporter(str(path), coverage)
    # A change to any line of a statement is a change to the statement.
    touched = source.translate_lines(changed)
    partial = {line for line, (exits, taken) in branches.items() if taken < exits} - set(never_ran)
    ranks = {
        line: sorted({int(rank) for text in contexts for rank in _RANK_CONTEXT.findall(text)})
        for line, contexts in coverage.get_data().contexts_by_lineno(str(path)).items()
    }
    measured = touched.intersection(statements)
    return whole, ChangedFile(
        name=name,
        text=source.source().removesuffix("\n").split("\n"),
        changed=changed,
        statements=measured,
        missing=measured & partial.union(never_ran),
        partial=measured & partial,
        excluded=touched.intersection(excluded),
        ranks={line: ranks[line] for line in sorted(measured) if ranks.get(line)},
    )
