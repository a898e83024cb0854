"""Three ways to start a rank: fork this process, fork a template, or start an interpreter."""

import atexit
import contextlib
import ctypes
import dataclasses
import gc
import importlib
import io
import marshal
import os
import pickle
import posix
import signal
import socket
import subprocess
import sys
import traceback
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol

import cloudpickle
import psutil

from hyper_parallel.testing.options import Options
from hyper_parallel.testing.ranks import coverage
from hyper_parallel.testing.ranks.channel import Channel

_PR_SET_PDEATHSIG = 1
_OMP_PAUSE_SOFT = 1
_MAX_SEAT_BYTES = 2**16
_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class Seat:
    """All that a process needs to become a rank. `descriptors` are its socket and the arena."""

    rank: int
    size: int
    options: Options
    directory: Path
    descriptors: tuple[int, ...]

    def file(self, name: str) -> Path:
        return self.directory / f"{name}.{self.rank}"


Program = Callable[[Seat], object]


class Launcher(Protocol):
    # What one idle rank costs, roughly and at least.
    rank_bytes: int

    def start(self, seat: Seat) -> int: ...

    def wait(self, pid: int) -> int:
        """The exit code, or the signal's number negated."""


def preload() -> None:
    """Import once what every forked rank would otherwise import for itself."""
    for module in ("hyper_parallel.testing.ranks.runtime", "torch._dynamo", "numpy.random"):
        importlib.import_module(module)


def can_fork(options: Options, autograd_has_run: bool) -> bool:
    """Neither an accelerator's runtime nor autograd's threads for it survive a fork."""
    import torch

    if options.backend != "fake" or options.device_type != "cpu" or _autograd_has_threads():
        return False
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return True
    module = torch.get_device_module(accelerator)
    return not module.is_initialized() and not (autograd_has_run and module.device_count())


def _autograd_has_threads() -> bool:
    """With no GPU too: on a CUDA build, fake tensors make autograd believe in some."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # The thread has ended.
            if name.read_bytes().startswith(b"pt_autograd"):
                return True
    return False


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]


def trim_heap() -> None:
    """Give back the holes that freed tensors leave between longer-lived objects."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)


def live_as_child(parent: int, body: Callable[[], object]) -> NoReturn:
    """Run `body` and exit. The process dies with its parent, and leaves Ctrl-C to it."""
    code = 1
    try:
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent:
            signal.signal(signal.SIGINT, lambda *_: None)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            body()
            code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        posix._exit(code)  # coverage.py may have patched os._exit to write the parent's file.


def _fork(body: Callable[[], object]) -> int:
    flush_output()
    # A child would wait for the threads of an OpenMP pool that it has not inherited.
    if pause := getattr(_libc, "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)
    parent = os.getpid()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About the parent's other threads.
        pid = os.fork()
    if not pid:
        gc.freeze()  # A collection would write to, and so copy, every inherited page.
        atexit._clear()
        live_as_child(parent, body)
    return pid


def _end_family(*_: object) -> NoReturn:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()
    posix._exit(0)


class Forker:
    rank_bytes = 12 * 2**20

    def __init__(self, program: Program) -> None:
        self._program = program

    def start(self, seat: Seat) -> int:
        return _fork(lambda: self._program(seat))

    def wait(self, pid: int) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class Template:
    """A copy of this process as it is now, from which ranks fork later, whatever has run since."""

    rank_bytes = Forker.rank_bytes

    def __init__(self, program: Program, prepare: Callable[[], object]) -> None:
        self._prepare = prepare
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._pid = _fork(lambda: self._serve(theirs, Forker(program)))

    def _serve(self, connection: socket.socket, forker: Forker) -> None:
        self._socket.close()
        # Unlike a rank, it outlives its parent long enough to end what the ranks have started.
        signal.signal(signal.SIGTERM, _end_family)
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        preload()
        self._prepare()
        while True:
            data, descriptors, _, _ = socket.recv_fds(connection, _MAX_SEAT_BYTES, 2)
            if not data:
                _end_family()
            request = pickle.loads(data)
            if isinstance(request, Seat):
                answer = forker.start(dataclasses.replace(request, descriptors=tuple(descriptors)))
            else:
                answer = forker.wait(request)
            for descriptor in descriptors:
                os.close(descriptor)
            connection.send(pickle.dumps(answer))

    def _ask(self, request: Seat | int, descriptors: tuple[int, ...] = ()) -> int:
        socket.send_fds(self._socket, [pickle.dumps(request)], descriptors)
        answer = self._socket.recv(_MAX_SEAT_BYTES)
        if not answer:
            raise OSError("the process that forks the ranks has died")
        return pickle.loads(answer)

    def start(self, seat: Seat) -> int:
        return self._ask(seat, seat.descriptors)

    def wait(self, pid: int) -> int:
        return self._ask(pid)

    def close(self) -> None:
        self._socket.close()
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops a function's file name, which findings and tracebacks need.
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class Interpreters:
    """Fresh interpreters, as accelerators need. `program` must pickle."""

    rank_bytes = 200 * 2**20

    def __init__(self, program: Program, environment: dict[str, str]) -> None:
        with io.BytesIO() as pickled:
            _Pickler(pickled).dump(program)
            self._program = pickled.getvalue()
        self._environment = {"OMP_NUM_THREADS": "1", **os.environ, **environment}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, seat: Seat) -> int:
        orders = seat.file("orders")
        orders.write_bytes(pickle.dumps((os.getpid(), coverage.settings(), seat, self._program)))
        boot = (
            "import sys; sys.path[:] = sys.argv[2:]; "
            f"from {__name__} import become_rank; become_rank(sys.argv[1])"
        )
        command = [sys.executable, "-c", boot, str(orders), *map(os.path.abspath, sys.path)]
        process = subprocess.Popen(command, pass_fds=seat.descriptors, env=self._environment)
        self._processes[process.pid] = process
        return process.pid

    def wait(self, pid: int) -> int:
        return self._processes.pop(pid).wait()


def become_rank(orders: str) -> NoReturn:
    parent, coverage_settings, seat, program = pickle.loads(Path(orders).read_bytes())

    def body() -> None:
        coverage.start(coverage_settings)
        pickle.loads(program)(seat)

    live_as_child(parent, body)


def connect(seat: Seat) -> Channel:
    """The rank's end. Its children must not hold it, or its death would go unnoticed."""
    for descriptor in seat.descriptors:
        os.set_inheritable(descriptor, False)
    connection = socket.socket(fileno=seat.descriptors[0])
    os.register_at_fork(after_in_child=connection.close)
    return Channel(connection)
