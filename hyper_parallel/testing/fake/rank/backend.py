"""Make torch's process groups in this rank run on the engine."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.testing import _c10d, _torch, intercept
from hyper_parallel.testing.calls import Call, Part, reduce_op_name
from hyper_parallel.testing.fake.rank.engine import Engine
from hyper_parallel.testing.fake.rank.pending import Pending
from hyper_parallel.testing.fake.rank.plans import FakeGroup
from hyper_parallel.testing.fake.rank.work import Future, Work
from hyper_parallel.testing.fake.rules import RULES
from hyper_parallel.testing.source import user_site

# torch gives a backend that is called just "fake" short cuts that skip real work.
BACKEND_NAME = "ranks_fake"


class _Thread(threading.local):
    reduce_op: Any = None


class FakeBackend:
    """It lasts as long as the process, while `engine` is replaced for each test."""

    engine: Engine

    def __init__(self) -> None:
        self.groups: dict[dist.ProcessGroup, FakeGroup] = {}
        self._destroyed: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
        self._batches: dict[FakeGroup, Pending] = {}
        self._thread = _Thread()
        self._done = Work()
        self._boxed_done = self._done.boxed()

    def begin(self, engine: Engine) -> None:
        self.engine = engine
        self._batches.clear()

    @contextlib.contextmanager
    def installed(self, device_type: str, target: str) -> Iterator[None]:
        _c10d.register_inert_backend(BACKEND_NAME, batching=RULES[target].streams)
        _c10d.wrap_coalescing(self._start_batch, self._end_batch)
        _c10d.wrap_reducing_methods(self._thread)
        _c10d.keep_join_handles()
        _c10d.before_shutdown(self._forget)
        _c10d.before_collecting_futures(self._force_futures)
        dist.monitored_barrier = self._wrap_monitored_barrier(dist.monitored_barrier)
        self._wrap_synchronize(torch.get_device_module(device_type))
        with intercept.answering(self._answer):
            yield

    def _forget(self, group: dist.ProcessGroup) -> None:
        if self.groups.pop(group, None):
            self._destroyed.add(group)

    def _answer(self, call: Call) -> Any:
        __tracebackhide__ = True
        group = self.groups.get(call.group)
        if group is None:
            if call.group in self._destroyed:
                raise RuntimeError(f"{call.kind} on a process group that has been destroyed")
            return None
        if call.reduce_op is not None:
            op = self._thread.reduce_op
            call.reduce_op = reduce_op_name(call.reduce_op if op is None else op)
            if call.reduce_op == "PREMUL_SUM":
                call.parts = _premultiplied(call.parts, _c10d.premul_factor(op))
        if self._batches and (batch := self._batches.get(group)):
            batch.calls.append(call)
            return batch.work.boxed()
        if call.blocking:
            self.engine.run(call, group)
            return self._boxed_done
        pending = Pending([call])
        work = Work.of(self.engine, pending)
        self.engine.issue(pending, group, batched=False, blocking=False)
        return work.boxed()

    def _start_batch(self, group: dist.ProcessGroup) -> bool:
        fake = self.groups.get(group)
        if fake is not None:
            batch = self._batches[fake] = Pending([])
            Work.of(self.engine, batch)
        return fake is not None

    def _end_batch(self, group: dist.ProcessGroup) -> Work | None:
        __tracebackhide__ = True
        fake = self.groups.get(group)
        if fake is None:
            return None
        batch = self._batches.pop(fake)
        work = batch.work
        self.engine.issue(batch, fake, batched=True, blocking=False)
        return work

    @staticmethod
    def _force_futures(futures: list[Any]) -> None:
        for future in futures:
            if isinstance(future, Future):
                future.wait()

    def _wrap_synchronize(self, device_module: Any) -> None:
        """Waiting for the whole device waits for the streams of its communicators too."""
        original = device_module.synchronize

        def synchronize(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            original(*args, **kwargs)
            self.engine.synchronize(user_site())

        device_module.synchronize = synchronize

    def _wrap_monitored_barrier(self, original: Callable[..., None]) -> Callable[..., None]:
        """torch's own refuses every backend that is not named gloo."""

        def monitored_barrier(group: Any = None, *args: Any, **kwargs: Any) -> None:
            chosen: Any = group or dist.group.WORLD
            if chosen in self.groups:
                chosen.monitored_barrier()
            else:
                original(group, *args, **kwargs)

        return monitored_barrier


def _premultiplied(parts: list[Part], factor: Any) -> list[Part]:
    with _torch.no_dispatch(), torch.no_grad():
        return [([t.clone().mul_(factor) for t in inputs], outputs) for inputs, outputs in parts]
