"""What the report is made from: plain data that pickles and needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hyper_parallel.testing.findings import Finding
from hyper_parallel.testing.source import Site


class TracedCall(NamedTuple):
    """One rank's call. Ranks are global, and times are `time.monotonic()` seconds."""

    kind: str
    ranks: tuple[int, ...]
    nbytes: int
    dtype: str | None
    peer: int | None
    root: int | None
    site: Site
    start: float
    end: float | None  # None if it never completed


@dataclass(frozen=True)
class TestTrace:
    """One test's result, with one list of calls for each rank."""

    __test__ = False  # despite its name, not for pytest to collect

    nodeid: str
    outcome: str
    size: int
    backend: str
    duration: float
    message: str = ""
    finding: Finding | None = None
    calls: Sequence[Sequence[TracedCall]] = ()
    # The kind of failure. A divergence has one, and no `finding`: it is a rank's own exception.
    kind: str | None = None
