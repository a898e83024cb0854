"""Tell whether a rank's other threads could still communicate."""

import math
import sys
import threading
from collections.abc import Container
from types import FrameType

from hyper_parallel.testing.source import RUN_BACKWARD

# Where a thread rests until another wakes it, as (module, function).
_RESTING = {
    ("threading", "wait"),
    ("threading", "join"),
    ("threading", "_wait_for_tstate_lock"),
    ("concurrent.futures.thread", "_worker"),
    ("selectors", "select"),
    ("multiprocessing.connection", "_recv"),
    ("multiprocessing.pool", "worker"),
    ("torch.autograd.graph", RUN_BACKWARD),
}
_RESTED_SECONDS = 0.05
# A daemon that wakes by itself is nearly always a monitor, which will never communicate.
_DAEMON_SECONDS = 1.0


def seconds_until_blocked(waiting: Container[int]) -> float:
    """How long the threads outside `waiting` must stay as they are, for the rank to be blocked."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # A cycle would keep every caller's tensors until a GC.
    awake = [
        thread
        for thread in threading.enumerate()
        if thread.ident in frames
        and thread.ident not in waiting
        and not _rests(frames[thread.ident])
    ]
    if not awake:
        return _RESTED_SECONDS
    return _DAEMON_SECONDS if all(thread.daemon for thread in awake) else math.inf


def _rests(frame: FrameType) -> bool:
    resting = (frame.f_globals.get("__name__"), frame.f_code.co_name) in _RESTING
    return resting and frame.f_locals.get("timeout") in (None, -1)
