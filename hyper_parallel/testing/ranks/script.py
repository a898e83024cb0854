"""Run a torchrun script in a rank, as the interpreter would."""

import atexit
import contextlib
import gc
import io
import os
import runpy
import sys
import threading

from hyper_parallel.testing.world import World


def run_script(world: World, path: str, arguments: list[str]) -> None:
    rank, size = str(world.rank), str(world.size)
    os.environ.update(GROUP_RANK="0", GROUP_WORLD_SIZE="1", ROLE_RANK=rank, ROLE_WORLD_SIZE=size)
    os.environ.update(TORCHELASTIC_RUN_ID="none", TORCHELASTIC_RESTART_COUNT="0")
    # Scripts read these, though nothing listens there.
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    sys.argv = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Whole lines, so that ranks do not interleave and a crash loses nothing.
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    atexit.register(_flush_open_files)
    try:
        runpy.run_path(os.path.abspath(path), run_name="__main__")
    except SystemExit as request:
        if request.code not in (None, 0):
            raise
    threading._shutdown()  # type: ignore[attr-defined]


def _flush_open_files() -> None:
    """A rank skips the interpreter's shutdown, which would do this."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                candidate.flush()
