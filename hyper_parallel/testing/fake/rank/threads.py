"""Tell whether a rank's other threads could still communicate."""

import sys
import threading
from collections.abc import Container
from types import FrameType

# Where a thread rests until another wakes it, as (module, function).
_RESTING = {
    ("threading", "wait"),
    ("threading", "join"),
    ("threading", "_wait_for_tstate_lock"),
    ("concurrent.futures.thread", "_worker"),
    ("selectors", "select"),
    ("multiprocessing.connection", "_recv"),
    ("multiprocessing.pool", "worker"),
    ("torch.autograd.graph", "_engine_run_backward"),
}


def others_rest(waiting: Container[int]) -> bool:
    """Whether every thread is one of `waiting`, or does nothing until another thread wakes it."""
    frames = sys._current_frames()
    return all(
        thread.ident in waiting
        or thread.ident not in frames
        or _rests(thread, frames[thread.ident])
        for thread in threading.enumerate()
    )


def _rests(thread: threading.Thread, frame: FrameType) -> bool:
    if (frame.f_globals.get("__name__"), frame.f_code.co_name) not in _RESTING:
        return False
    # A timed rest ends by itself. In a daemon that is a monitor's tick, which never ends.
    return thread.daemon or frame.f_locals.get("timeout") in (None, -1)
