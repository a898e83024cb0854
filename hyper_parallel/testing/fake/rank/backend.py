"""Make torch's process groups in this rank run on the engine."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.testing import _c10d, _torch, intercept
from hyper_parallel.testing.calls import Call
from hyper_parallel.testing.fake.rank.engine import Engine, FakeGroup, Pending
from hyper_parallel.testing.fake.rank.work import LazyFuture, Work
from hyper_parallel.testing.fake.rules import RULES

# torch gives a backend that is called just "fake" short cuts that skip real work.
BACKEND_NAME = "ranks_fake"


class _Thread(threading.local):
    premul_factor: Any = None


class FakeBackend:
    """It lasts as long as the process, while `engine` is replaced for each test."""

    engine: Engine

    def __init__(self) -> None:
        self._groups: weakref.WeakKeyDictionary[Any, FakeGroup] = weakref.WeakKeyDictionary()
        self._batches: dict[FakeGroup, Pending] = {}
        self._thread = _Thread()

    def begin(self, engine: Engine) -> None:
        self.engine = engine
        self._batches.clear()
        self._done = Work(engine, None)
        self._boxed_done = self._done.boxed()

    def adopt(self, group: dist.ProcessGroup, fake: FakeGroup) -> None:
        self._groups[group] = fake

    @contextlib.contextmanager
    def installed(self, target: str) -> Iterator[None]:
        _c10d.register_inert_backend(BACKEND_NAME, batching=RULES[target].streams)
        _c10d.wrap_coalescing(self._start_batch, self._end_batch)
        _c10d.wrap_reducing_methods(self._note_factor)
        _c10d.before_collecting_futures(self._force_futures)
        dist.monitored_barrier = self._wrap_monitored_barrier(dist.monitored_barrier)
        with intercept.answering(self._answer):
            yield

    def _answer(self, call: Call) -> Any:
        __tracebackhide__ = True
        group = self._groups.get(call.group)
        if group is None:
            return None
        if not _c10d.is_registered(call.group):
            raise RuntimeError(
                f"{call.kind} on a process group that has been destroyed. A group lasts until the "
                "end of the test that made it; to share one, make it in a fixture of wider scope."
            )
        if call.reduce_op == "PREMUL_SUM":
            call = self._premultiplied(call)
        batch = self._batches.get(group)
        if batch is not None:
            batch.calls.append(call)
            assert batch.work is not None
            return batch.work.boxed()
        pending = Pending(group, [call])
        if call.blocking:
            self.engine.issue(pending, batched=False, blocking=True)
            return self._boxed_done
        work = pending.work = Work(self.engine, pending)
        self.engine.issue(pending, batched=False, blocking=False)
        return work.boxed()

    def _note_factor(self, factor: Any) -> None:
        self._thread.premul_factor = factor

    def _premultiplied(self, call: Call) -> Call:
        factor = self._thread.premul_factor()
        with _torch.no_dispatch(), torch.no_grad():
            parts: Any = [
                (
                    [(tensor * factor).to(tensor.dtype).view(tensor.shape) for tensor in inputs],
                    outputs,
                )
                for inputs, outputs in call.parts
            ]
        return dataclasses.replace(call, parts=parts)

    def _start_batch(self, group: dist.ProcessGroup) -> bool:
        fake = self._groups.get(group)
        if fake is not None:
            batch = self._batches[fake] = Pending(fake, [])
            batch.work = Work(self.engine, batch)
        return fake is not None

    def _end_batch(self, group: dist.ProcessGroup) -> Work | None:
        __tracebackhide__ = True
        if group not in self._groups:
            return None
        batch = self._batches.pop(self._groups[group])
        work = batch.work
        self.engine.issue(batch, batched=True, blocking=False)
        return work

    @staticmethod
    def _force_futures(futures: list[Any]) -> None:
        for future in futures:
            if isinstance(future, LazyFuture):
                future.wait()

    def _wrap_monitored_barrier(self, original: Callable[..., None]) -> Callable[..., None]:
        """torch's own refuses every backend that is not named gloo."""

        def monitored_barrier(group: Any = None, *args: Any, **kwargs: Any) -> None:
            chosen = group or dist.group.WORLD
            if isinstance(chosen, dist.ProcessGroup) and chosen in self._groups:
                chosen.monitored_barrier()
            else:
                original(group, *args, **kwargs)

        return monitored_barrier
