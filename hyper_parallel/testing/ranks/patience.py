"""How long the ranks that still run are given, once another has failed."""

import contextlib
import time
from collections.abc import Iterable

import psutil

_IDLE_SECONDS = 0.3
_BUSY_CPU_SECONDS = 0.5
_LONGEST_SECONDS = 5


class Patience:
    """Ranks that are about to fail alike should get there, so that the report is the same on
    every run. On a loaded machine that takes longer, so a busy rank is given CPU time.
    """

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._first_cpu: dict[int, float] = {}
        self._last_busy: dict[int, float] = {}

    def is_over(self, pids: Iterable[int]) -> bool:
        now = time.monotonic()
        if now - self._start > _LONGEST_SECONDS:
            return True
        spent = [self._is_spent(pid, now) for pid in pids]
        return all(spent)

    def _is_spent(self, pid: int, now: float) -> bool:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            cpu = sum(process.cpu_times()[:2])
            if cpu - self._first_cpu.setdefault(pid, cpu) > _BUSY_CPU_SECONDS:
                return True
            if process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                self._last_busy[pid] = now
        return now - self._last_busy.get(pid, self._start) > _IDLE_SECONDS
