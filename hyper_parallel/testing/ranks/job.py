"""What the controller asks of the ranks, and what comes of it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hyper_parallel.testing.findings import Finding
from hyper_parallel.testing.options import Options
from hyper_parallel.testing.report import TestTrace, TracedCall


@dataclass(frozen=True)
class Job:
    """One test, function or script. `task` is for the ranks' program to read."""

    task: Any
    options: Options
    directory: Path
    # The ranks end after it.
    last: bool = False
    # A failing rank opens a debugger, while the others wait.
    debug: bool = False
    # A script makes its own default group.
    own_group: bool = False


@dataclass
class Outcome:
    """`kind` is None for a clean run, "error" for an exception, or else a finding's kind.

    `ranks` are those at fault. With no `finding`, their results hold the exceptions.
    """

    results: dict[int, Any] = field(default_factory=dict)
    kind: str | None = None
    ranks: list[int] = field(default_factory=list)
    finding: Finding | None = None
    calls: list[list[TracedCall]] = field(default_factory=list)
    duration: float = 0
    reusable: bool = True

    def trace(self, name: str, verdict: str, options: Options, message: str) -> TestTrace:
        size, backend = len(self.calls), options.backend
        details = self.duration, message, self.finding, self.calls, self.kind
        return TestTrace(name, verdict, size, backend, *details)
