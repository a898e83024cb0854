"""What every rank process does, whatever it runs: set up, take jobs, and report failures."""

import ast
import atexit
import contextlib
import faulthandler
import functools
import itertools
import os
import random
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
import torch.distributed as dist

from hyper_parallel.testing import intercept
from hyper_parallel.testing.fake.arena import Arena
from hyper_parallel.testing.fake.rank.backend import FakeBackend
from hyper_parallel.testing.fake.rank.engine import Engine
from hyper_parallel.testing.findings import Evidence, Finding
from hyper_parallel.testing.ranks import coverage
from hyper_parallel.testing.ranks.groups import Groups
from hyper_parallel.testing.ranks.job import Job
from hyper_parallel.testing.ranks.launch import Seat, connect, flush_output, trim_heap
from hyper_parallel.testing.ranks.link import STACK_SIGNAL, Link, Stranded
from hyper_parallel.testing.ranks.tracing import Tracer
from hyper_parallel.testing.sanitize.pinning import simulated_pinning
from hyper_parallel.testing.sanitize.sanitizer import Sanitizer
from hyper_parallel.testing.source import raised_at, syntax_of
from hyper_parallel.testing.world import World

_JOBS_BETWEEN_TRIMS = 100
_installed = contextlib.ExitStack()


@functools.cache
def install(backend: str, device_type: str, target: str) -> FakeBackend | None:
    """Change torch, for good, in the ways that all ranks share. A template does it for them."""
    if device_type == "cpu":
        _installed.enter_context(simulated_pinning())
    if backend != "fake":
        return None
    fake = FakeBackend()
    _installed.enter_context(fake.installed(device_type, target))
    return fake


class Rank:
    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._coverage = coverage.Recorder(seat.rank)
        self.link = Link(connect(seat))
        self._stacks = seat.file("stacks").open("w")
        faulthandler.enable(self._stacks)
        faulthandler.register(STACK_SIGNAL, self._stacks)
        torch.set_num_threads(1)
        # A rank that wakes then leaves the controller its core, until all have their answer.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self.world = World.active = World(seat.rank, seat.size, _choose_device(seat), seat.options)
        self._fake = install(seat.options.backend, seat.options.device_type, seat.options.target)
        self._arena = Arena(seat.descriptors[1], seat.size)
        self._groups = Groups(seat, self.link, self._fake)
        self._failed = False
        # What the ranks that wait for this one are told it did.
        self.ending = "finished"

    def serve(
        self, execute: Callable[[Job], Any], leave: Callable[[], None] = lambda: None
    ) -> None:
        """Run jobs until one is the last or fails. `leave` cleans up before the process ends."""
        for count in itertools.count(1):
            if not count % _JOBS_BETWEEN_TRIMS:
                trim_heap()
            job = self.link.receive()
            result = self._run(job, execute)
            reusable = not (job.last or self.link.stopped) and self._groups.reusable
            if not reusable:
                self.link.tell("result", result)
                leave()
                atexit._run_exitfuncs()
                if self._fake is None and dist.is_initialized() and not self.link.stopped:
                    dist.destroy_process_group()
            flush_output()
            sent = result if reusable else None
            self.link.tell("finished", self.ending, sent, reusable, self._coverage.take())
            if not reusable:
                # The controller ends this process, once it has found the processes that it began.
                with contextlib.suppress(EOFError):
                    while True:
                        self.link.receive()
                return

    def _run(self, job: Job, execute: Callable[[Job], Any]) -> Any:
        seat, options, link = self._seat, job.options, self.link
        rank, size = str(seat.rank), str(seat.size)
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        self.world.begin(options, job.directory)
        self.ending = "finished"
        sanitizer = Sanitizer(seat.rank, link.report) if options.sanitize else None
        if self._fake:
            self._fake.begin(Engine(seat.rank, link, self._arena, sanitizer))
        if not job.own_group:
            self._groups.begin()
        self.seed()
        link.tell("begun")
        result = None
        with contextlib.suppress(Stranded), contextlib.ExitStack() as watchers:
            if options.report or self._fake is None:
                tracer = Tracer(link, bool(options.report), self._fake is not None)
                watchers.enter_context(intercept.observing(tracer))
            if sanitizer is not None:
                watchers.enter_context(sanitizer)
            try:
                link.interruptible = True
                link.check_running()
                result = execute(job)
            finally:
                link.interruptible = False
            if self._fake and not link.stopped:
                self._fake.engine.drain()
        return result

    def seed(self) -> None:
        seed = self.world.options.seed
        random.seed(seed)
        numpy.random.seed(seed)
        if self.world.device.type == "cpu":
            torch.default_generator.manual_seed(seed)  # A hundredth of torch.manual_seed's time.
        else:
            torch.manual_seed(seed)

    @contextlib.contextmanager
    def outliving_the_test(self) -> Iterator[None]:
        """What is set up in here serves later tests too."""
        try:
            yield
        finally:
            self._groups.reserve()
            if self._fake:
                for group in self._fake.engine.plans.groups:
                    group.warm = True
            self.seed()

    def fail(self, error: BaseException) -> BaseException | None:
        """Tell the controller of an exception. Return the one to show, if it is this rank's own."""
        link = self.link
        link.interruptible = False
        if self._failed:
            parts = getattr(error, "exceptions", [error])
            return None if all(isinstance(part, Stranded) for part in parts) else error
        own: BaseException | None = error
        if link.stopped or isinstance(error, Stranded):
            # On a real backend, what a stopped rank unwinds from is the loss of its peers.
            own = _unwinding_from(error) if self._fake else None
        if own is None:
            link.stopped = True
            return None
        finding = self._fake.engine.ownership.behind(own) if self._fake else None
        if finding is None and isinstance(own, SystemExit):
            evidence = Evidence(self.world.rank, f"called sys.exit({own.code!r})", raised_at(own))
            code = own.code if isinstance(own.code, int) else int(own.code is not None)
            finding = Finding("died", f"rank {self.world.rank} exited with code {code}", [evidence])
        if finding is not None:
            link.note(finding)
            return None
        self._failed = link.stopped = True
        diverged = isinstance(own, AssertionError) and getattr(own, "kind", None) == "divergence"
        link.tell("failed", "divergence" if diverged else "error")
        return own


def _choose_device(seat: Seat) -> torch.device:
    device_type = seat.options.device_type
    if device_type == "cpu":
        return torch.device("cpu")
    if device_type == "npu":
        import torch_npu  # noqa: F401
    index = 0 if seat.options.backend == "fake" else seat.rank
    module = torch.get_device_module(device_type)
    module.set_device(index)
    module.init()  # Or DeviceMesh would choose a device again, by LOCAL_RANK.
    return torch.device(device_type, index)


def _unwinding_from(stranded: BaseException) -> BaseException | None:
    """The exception that was on its way out when a `finally` or `with` block got stranded."""
    earlier = stranded.__context__
    if not isinstance(stranded, Stranded) or not isinstance(earlier, Exception):
        return None
    if earlier.__traceback__ is None:
        return None
    handler = earlier.__traceback__.tb_frame
    for frame, line in traceback.walk_tb(stranded.__traceback__):
        if frame is handler:
            caught = [
                node
                for node in ast.walk(syntax_of(frame.f_code.co_filename))
                if isinstance(node, ast.ExceptHandler)
                and node.lineno <= line <= (node.end_lineno or 0)
            ]
            if not caught or isinstance(caught[-1].body[-1], ast.Raise):
                return earlier
    return None
