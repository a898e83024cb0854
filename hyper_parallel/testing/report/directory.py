"""The report's files. Any process may add a test's page; the index is made from their summaries."""

import hashlib
import json
import os
import re
from collections import Counter
from pathlib import Path

from hyper_parallel.testing.findings import KINDS
from hyper_parallel.testing.pages import write_page, write_style_sheet
from hyper_parallel.testing.report.calls import find_culprits, last_calls, list_calls
from hyper_parallel.testing.report.timeline import Timeline
from hyper_parallel.testing.report.trace import TestTrace
from hyper_parallel.testing.report.volume import Traffic, tabulate

_STYLE_SHEET = "ranks-report.css"
_TEST_FILE = re.compile(r"ranks-[0-9a-f]{16}\.(html|json)")
_SIGNATURE = b'<meta name="generator" content="hyper-parallel">'


def start_report(directory: str | os.PathLike[str]) -> None:
    """Make the directory, and remove an earlier report's own files from it.

    Raises an `OSError` if it cannot be written, or holds an `index.html` that is someone else's.
    """
    directory = Path(directory)
    index = directory / "index.html"
    if index.exists() and _SIGNATURE not in index.read_bytes():
        raise FileExistsError(
            f"{index} is not from an earlier report and would be overwritten: "
            "choose another directory for the report"
        )
    directory.mkdir(parents=True, exist_ok=True)
    for path in (index, *_test_files(directory)):
        path.unlink(missing_ok=True)
    write_style_sheet(directory / _STYLE_SHEET)


def save_trace(directory: str | os.PathLike[str], trace: TestTrace) -> None:
    """Write one test's page, and its row for the index."""
    digest = hashlib.sha256(ascii((trace.nodeid, trace.size)).encode()).hexdigest()
    page = Path(directory, f"ranks-{digest[:16]}.html")
    kinds, lines = tabulate(trace.calls)
    culprits = find_culprits(trace)
    kind = trace.finding.kind if trace.finding else trace.kind
    summary = {
        "page": page.name,
        "nodeid": trace.nodeid,
        "outcome": trace.outcome,
        "size": trace.size,
        "backend": trace.backend,
        "duration": trace.duration,
        "finding": kind if kind in KINDS else "",
        "calls": sum(row.calls for row in kinds),
        "nbytes": sum(row.nbytes for row in kinds),
    }
    messages = [trace.message] if trace.message else []
    if trace.finding and trace.finding.headline not in (trace.message or ""):
        messages.insert(0, str(trace.finding))
    last = last_calls(trace, culprits)
    timeline = Timeline([dict(enumerate(c)) for c in trace.calls], culprits) if kinds else None
    write_page(
        page,
        "test.html",
        style_sheet=_STYLE_SHEET,
        trace=trace,
        summary=summary,
        messages=messages,
        kinds=kinds,
        lines=lines,
        timeline=timeline,
        close_up=Timeline(last, culprits) if timeline and timeline.merged else None,
        traffic=Traffic(trace.calls) if kinds else None,
        listings=list_calls(last, culprits),
    )
    # Renamed into place, so that a worker killed here leaves no half-written summary.
    draft = page.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(summary), encoding="utf-8")
    draft.replace(page.with_suffix(".json"))


def finish_report(directory: str | os.PathLike[str]) -> Path:
    """Write the index, with failures first, then expected findings, and return its path."""
    directory = Path(directory)
    tests = [json.loads(p.read_bytes()) for p in _test_files(directory) if p.suffix == ".json"]
    tests.sort(
        key=lambda t: (t["outcome"] not in ("failed", "error"), not t["finding"], t["nodeid"])
    )
    index = directory / "index.html"
    outcomes = Counter(test["outcome"] for test in tests)
    write_page(index, "index.html", style_sheet=_STYLE_SHEET, tests=tests, outcomes=outcomes)
    return index


def _test_files(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if _TEST_FILE.fullmatch(path.name)]
