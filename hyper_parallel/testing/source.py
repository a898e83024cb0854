"""Find the user's own source line behind a call that went through torch."""

import ast
import functools
import importlib.util
import linecache
import os
import sys
import sysconfig
import threading
import traceback
from types import FrameType
from typing import NamedTuple


class Site(NamedTuple):
    """A line of source. It prints as `train.py:41 in log_loss`."""

    file: str
    line: int
    function: str

    @property
    def location(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def __str__(self) -> str:
        return f"{self.location} in {self.function}"


UNKNOWN_SITE = Site("<unknown>", 0, "<unknown>")
# The function of torch in which a caller of `backward` waits.
RUN_BACKWARD = "_engine_run_backward"


def _home(name: str) -> str:
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.origin is not None
    return spec.origin.removesuffix("__init__.py")


_LIBRARIES = (
    *map(_home, ("torch", "hyper_parallel", "_pytest", "pluggy", "typing_extensions")),
    "<",
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_library_files: set[str] = set()


@functools.cache
def is_user_file(path: str) -> bool:
    """Whether `path` lies outside torch, pytest, this package and the standard library."""
    standard = path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
    if standard or "torchinductor_" in path or path.startswith(_LIBRARIES):
        _library_files.add(path)
    return path not in _library_files


def user_site() -> Site:
    """The innermost user frame of this thread, or else of the one that it runs a backward for."""
    return _site_from(sys._getframe(1)) or _site_of_backward() or UNKNOWN_SITE


def _site_from(frame: FrameType | None) -> Site | None:
    while frame is not None:
        file = frame.f_code.co_filename
        if file not in _library_files and is_user_file(file):
            return tuple.__new__(Site, (file, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return None


def _site_of_backward() -> Site | None:
    """On an accelerator, autograd has a thread of its own, while the caller waits."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # A cycle would keep every caller's tensors until a GC.
    waiting = (frame for frame in frames.values() if frame.f_code.co_name == RUN_BACKWARD)
    return next(filter(None, map(_site_from, waiting)), None)


@functools.lru_cache(maxsize=8)
def syntax_of(file: str) -> ast.Module:
    """Empty if the file is not Python."""
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return ast.parse("")


def raised_at(error: BaseException) -> Site:
    """The innermost user frame of an exception."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_user_file(frame.f_code.co_filename):
            return Site(frame.f_code.co_filename, line, frame.f_code.co_name)
    return UNKNOWN_SITE


def summarise(error: BaseException) -> str:
    """`ValueError: the message`, even if the exception cannot print itself."""
    message = str(traceback.TracebackException.from_exception(error))
    return f"{type(error).__name__}: {message}".removesuffix(": ")
