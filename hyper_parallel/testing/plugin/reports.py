"""Turn the reports of a test's ranks into the reports of one test."""

import os
import shlex
from collections.abc import Sequence
from typing import Any, Literal

import pytest

from hyper_parallel.testing.findings import RankFailure, name_ranks
from hyper_parallel.testing.options import Options
from hyper_parallel.testing.plugin import _pytest
from hyper_parallel.testing.plugin.marker import Plan
from hyper_parallel.testing.plugin.settings import flag
from hyper_parallel.testing.plugin.worker import RankResult
from hyper_parallel.testing.ranks.job import Outcome
from hyper_parallel.testing.ranks.launch import Seat

Phase = Literal["setup", "call", "teardown"]
_PHASES: tuple[Phase, ...] = ("setup", "call", "teardown")
_MOST_CAUSES = 8
_GRAVITY = {"passed": 0, "skipped": 1, "failed": 2}


def _report(
    item: pytest.Item, when: Phase, outcome: Any = "passed", longrepr: Any = None, **extra: Any
) -> pytest.TestReport:
    keywords: Any = dict.fromkeys(item.keywords, 1)
    return pytest.TestReport(item.nodeid, item.location, keywords, outcome, longrepr, when, **extra)


def _failure(item: pytest.Item, when: Phase, text: str) -> pytest.TestReport:
    line = (item.location[1] or 0) + 1
    return _report(item, when, "failed", _pytest.plain_failure(text, str(item.path), line))


def not_run(item: pytest.Item, why: str) -> list[pytest.TestReport]:
    return [_failure(item, "setup", why), _report(item, "teardown")]


def failed(item: pytest.Item, text: str) -> list[pytest.TestReport]:
    return [_report(item, "setup"), _failure(item, "call", text), _report(item, "teardown")]


def skipped(item: pytest.Item, reason: str, **extra: Any) -> list[pytest.TestReport]:
    where = (str(item.path), (item.location[1] or 0) + 1, f"Skipped: {reason}")
    return [_report(item, "setup", "skipped", where, **extra), _report(item, "teardown")]


def from_current_exception(item: pytest.Item, when: Phase) -> pytest.TestReport:
    return _report(item, when, "failed", item.repr_failure(pytest.ExceptionInfo.from_current()))


def merge(
    item: pytest.Item, chosen: Plan, outcome: Outcome, seats: Sequence[Seat]
) -> list[pytest.TestReport]:
    results: dict[int, RankResult] = {r: got for r, got in sorted(outcome.results.items()) if got}
    for result in results.values():
        if result.exit is not None:
            pytest.exit(*result.exit)
    _record_warnings(item, results)
    if outcome.kind is None:
        phases = _gravest(item, results)
        if chosen.expect and all(phase.passed for phase in phases):
            text = f"expected a finding of the kind {chosen.expect}, but the test ran clean"
            phases = _unless_expected_to_fail(item, failed(item, text), results)
    elif outcome.kind == chosen.expect:
        phases = [_report(item, when) for when in _PHASES]
    else:
        footer = _footer(item, chosen)
        if outcome.finding is not None:
            text = "\n  ".join([str(outcome.finding), *footer])
            phases = _unless_expected_to_fail(item, failed(item, text), results)
        else:
            phases = _own_failure(item, outcome, results, footer)
    _attach_output(phases, results, seats)
    properties = [pair for result in results.values() for pair in result.properties]
    for phase in phases:
        phase.user_properties = list({repr(pair): pair for pair in properties}.values())
    if outcome.kind and len(phases) > 2:
        phases[1].duration = outcome.duration
    return phases


def _load(item: pytest.Item, data: dict[str, Any]) -> pytest.TestReport:
    return item.config.hook.pytest_report_from_serializable(config=item.config, data=data)


def _gravest(item: pytest.Item, results: dict[int, RankResult]) -> list[pytest.TestReport]:
    phases: list[pytest.TestReport] = []
    for when in _PHASES:
        made = [result.phases[when] for result in results.values() if when in result.phases]
        if made and (when != "call" or phases[0].passed):
            phases.append(_load(item, max(made, key=lambda data: _GRAVITY[data["outcome"]])))
    return phases


def _own_failure(
    item: pytest.Item, outcome: Outcome, results: dict[int, RankResult], footer: list[str]
) -> list[pytest.TestReport]:
    causes = {rank: results[rank].cause for rank in outcome.ranks}
    if not all(causes.values()):
        return not_run(item, str(results[outcome.ranks[0]].leftover_error))
    # A failure that an xfail marker excuses gives way to one that it does not.
    real = [r for r, c in causes.items() if c and results[r].phases[c.when]["outcome"] == "failed"]
    lead = (real or outcome.ranks)[0]
    own = results[lead].phases
    phases = [_load(item, own[when]) for when in _PHASES if when in own]
    if "teardown" not in own:
        phases.append(_report(item, "teardown"))
    alike: dict[Any, list[int]] = {}
    for rank in real:
        alike.setdefault(causes[rank], []).append(rank)
    if alike:
        (cause, ranks), *others = alike.items()
        if outcome.kind == "divergence":
            heading = summary = cause.message.partition(": ")[2]
        else:
            heading, summary = (
                f"{name_ranks(ranks)} failed:",
                f"{name_ranks(ranks)}: {cause.message}",
            )
        also = [
            f"{name_ranks(r)} also failed, at {c.site.location}: {c.message}"
            for c, r in others[:_MOST_CAUSES]
        ]
        report = next(phase for phase in phases if phase.when == cause.when)
        report.longrepr = _pytest.reword(
            report.longrepr, heading, summary, "\n".join(also + footer)
        )
    return phases


def _unless_expected_to_fail(
    item: pytest.Item, phases: list[pytest.TestReport], results: dict[int, RankResult]
) -> list[pytest.TestReport]:
    xfail = None if item.config.option.runxfail else _pytest.evaluate_xfail_marks(item)
    # A marker that a fixture or the test adds is known only in the ranks.
    made = (data for result in results.values() for data in result.phases.values())
    reasons = [data["wasxfail"] for data in made if "wasxfail" in data]
    if xfail and (xfail.raises is None or _covers_findings(xfail.raises)):
        reasons = [xfail.reason]
    if reasons:
        phases[1].outcome, phases[1].wasxfail = "skipped", reasons[0]
    return phases


def _covers_findings(raises: Any) -> bool:
    return isinstance(raises, type | tuple) and issubclass(RankFailure, raises)


def _footer(item: pytest.Item, chosen: Plan) -> list[str]:
    options, default = chosen.options, Options()
    path = os.path.relpath(item.path, item.config.invocation_params.dir)
    words = ["pytest", shlex.quote(f"{path}::{item.nodeid.partition('::')[2]}")]
    words += [
        f"{flag(name)}={getattr(options, name)}"
        for name in ("backend", "device", "target", "seed")
        if name == "seed" or getattr(options, name) != getattr(default, name)
    ]
    words += [flag("sanitize")] if options.sanitize else []
    expected = [f"The test expected {chosen.expect}, and not this."] if chosen.expect else []
    return [*expected, f"Replay: {' '.join(words)}"]


def _attach_output(
    phases: list[pytest.TestReport], results: dict[int, RankResult], seats: Sequence[Seat]
) -> None:
    ranks_of: dict[tuple[str, str], list[int]] = {}
    for seat in seats:
        if seat.rank in results:
            sections = results[seat.rank].sections
        else:
            files = [(name, seat.file(name)) for name in ("stdout", "stderr")]
            texts = [
                (name, file.read_text(errors="replace")) for name, file in files if file.exists()
            ]
            sections = [(f"Captured {name} call", text) for name, text in texts if text]
        for section in sections:
            ranks_of.setdefault(section, []).append(seat.rank)
    for phase in phases:
        so_far = _PHASES[: _PHASES.index(phase.when) + 1]
        phase.sections = [
            (f"{title} ({name_ranks(ranks)})", text)
            for (title, text), ranks in ranks_of.items()
            if title.endswith(so_far) or not title.endswith(_PHASES)
        ]


def _record_warnings(item: pytest.Item, results: dict[int, RankResult]) -> None:
    distinct = dict.fromkeys(warning for result in results.values() for warning in result.warnings)
    for warning in distinct:
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": warning.rebuild(),
                "when": "runtest",
                "nodeid": item.nodeid,
                "location": None,
            }
        )
