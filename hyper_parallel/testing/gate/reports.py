"""Write coverage.py's reports of the whole source, and the reports of the change."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from coverage import Coverage
from diff_cover.diff_reporter import BaseDiffReporter
from diff_cover.report_generator import JsonReportGenerator
from diff_cover.violationsreporters.base import BaseViolationReporter, Violation

from hyper_parallel.testing.gate.measure import ChangedFile
from hyper_parallel.testing.gate.verdict import Verdict
from hyper_parallel.testing.pages import write_page, write_style_sheet

CONTEXT_LINES = 3
_STYLE_SHEET = "diff-cover.css"


def remove_reports(output: Path) -> None:
    """An earlier verdict must not be published as this run's."""
    for name in ("coverage.xml", "diff-cover.html", "diff-cover.md", "diff-cover.json"):
        (output / name).unlink(missing_ok=True)


def write_reports(output: Path, verdict: Verdict, coverage: Coverage, sources: list[str]) -> None:
    output.mkdir(parents=True, exist_ok=True)
    coverage.xml_report(sources, outfile=str(output / "coverage.xml"))
    contexts = any(coverage.get_data().measured_contexts())
    coverage.html_report(sources, directory=str(output / "html"), show_contexts=contexts)

    write_style_sheet(output / _STYLE_SHEET)
    for name in ("diff-cover.html", "diff-cover.md"):
        write_page(
            output / name, name, verdict=verdict, excerpts=excerpts, style_sheet=_STYLE_SHEET
        )

    change = _Change(verdict)
    document = JsonReportGenerator(change, change).report_dict()
    for name, statistics in document["src_stats"].items():
        statistics["ranks"] = change.files[name].ranks
    document |= {"passed": not verdict.failures, "failures": verdict.failures}
    (output / "diff-cover.json").write_text(json.dumps(document, indent=1), encoding="utf-8")


class SourceLine(NamedTuple):
    number: int
    text: str


def excerpts(file: ChangedFile, lines: set[int]) -> list[list[SourceLine]]:
    """Runs of source around `lines`."""
    near = {line + step for line in lines for step in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
    numbered = (SourceLine(*pair) for pair in enumerate(file.text, 1))
    runs = itertools.groupby(numbered, lambda line: line.number in near)
    return [list(run) for shown, run in runs if shown]


class _Change(BaseDiffReporter, BaseViolationReporter):
    """Both of diff-cover's inputs, so that tools which read its JSON can read the gate's."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.scope)
        self.files = {file.name: file for file in verdict.files}

    def src_paths_changed(self) -> Sequence[str]:
        return list(self.files)

    def lines_changed(self, src_path: str) -> list[int]:
        return sorted(self.files[src_path].changed | self.files[src_path].statements)

    def measured_lines(self, src_path: str) -> set[int]:
        return self.files[src_path].statements

    def violations(self, src_path: str) -> list[Violation]:
        return [Violation(line, None) for line in self.files[src_path].missing]
