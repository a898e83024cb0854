"""What every benchmark shares: a row of the table, and a fair timer."""

import importlib
import statistics
import time
from typing import NamedTuple


class Row(NamedTuple):
    """Less is better for both figures, so the ratio is `peer / ours`.

    `target` is the least ratio asked for: 2 for "twice as fast", 1 / 1.2 for "at most 1.2x".
    """

    name: str
    ours: float
    peer: float
    unit: str
    peer_name: str
    target: float | None = None

    @property
    def ratio(self):
        return self.peer / self.ours if self.ours else float("inf")


def median_seconds(*functions, rounds=7, calls=1):
    """Seconds per call of each function. They take turns, so that drift favours none of them."""
    for function in functions:
        function()
    samples = [[] for _ in functions]
    for _ in range(rounds):
        for function, times in zip(functions, samples, strict=True):
            start = time.perf_counter()
            for _ in range(calls):
                function()
            times.append((time.perf_counter() - start) / calls)
    return [statistics.median(times) for times in samples]


def collect_rows(name):
    return list(importlib.import_module(f"benchmarks.bench_{name}").rows())
