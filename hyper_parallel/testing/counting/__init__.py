"""Count what code communicates, and pin it down in tests."""

from hyper_parallel.testing.counting.checks import CommAssertions, checksAssert
from hyper_parallel.testing.counting.log import CommLog
from hyper_parallel.testing.counting.mode import CommMode
from hyper_parallel.testing.counting.record import Record

__all__ = ["CommAssertions", "CommLog", "CommMode", "Record", "checksAssert"]
