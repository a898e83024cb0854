"""The assertion in the style of `unittest` suites."""

from typing import Any

from hyper_parallel.testing.counting.functional import KEYS
from hyper_parallel.testing.counting.record import check_kind, table


def checksAssert(comm_mode: Any, key: Any, expected_value: int, expected_total_value: int) -> None:
    """Assert the total number of calls, then the number for `key`: an op packet or a kind."""
    __tracebackhide__ = True
    key = getattr(key, "overloadpacket", key)
    if hasattr(key, "overloads"):
        key = KEYS.get(key, key)
        count = comm_mode.get_comm_counts().get(key, 0)
    else:
        check_kind(key)
        count = comm_mode.where(kind=key).get_total_counts()
    rows = [
        ("total", expected_total_value, comm_mode.get_total_counts()),
        (key, expected_value, count),
    ]
    for label, expected, actual in rows:
        if expected != actual:
            seen = ", ".join(f"{op}: {n}" for op, n in comm_mode.get_comm_counts().items())
            raise AssertionError(
                f"wrong number of calls. {label}: expected {expected}, got {actual}\n"
                f"{table([('', 'expected', 'actual'), *rows], '  ')}\n"
                f"By key: {seen or 'none'}\n{comm_mode}"
            )


class CommAssertions:
    """A mixin for `unittest.TestCase`, or any test class."""

    checksAssert = staticmethod(checksAssert)
