"""The handle that an asynchronous call returns."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel.testing import _torch
from hyper_parallel.testing.fake.rank.engine import Engine
from hyper_parallel.testing.fake.rank.pending import Pending
from hyper_parallel.testing.source import user_site

# C++ can outlive Python's last reference to a handle, and would then wait on an empty shell for
# ever. So the latest dropped handles are kept, without their tensors. Keeping many would fragment
# the heap.
_dropped: list["Work"] = []
_DROPPED_KEPT = 128


class Work(dist.Work):
    """A plain `Work()` stands for a call that has already returned its result."""

    _engine: Engine
    _pending: Pending | None = None

    @classmethod
    def of(cls, engine: Engine, pending: Pending) -> "Work":
        work = pending.work = cls()
        work._engine, work._pending = engine, pending
        return work

    def __del__(self) -> None:
        vars(self).clear()
        _dropped.append(self)
        if len(_dropped) > 2 * _DROPPED_KEPT and not _torch.unwaited_functional_calls():
            del _dropped[:-_DROPPED_KEPT]

    @_torch.hidden_from_dynamo
    def wait(self, timeout: Any = None) -> bool:
        __tracebackhide__ = True
        if self._pending is not None:
            self._engine.wait(self._pending, user_site())
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    @_torch.hidden_from_dynamo
    def is_completed(self) -> bool:
        return self._pending is None or self._engine.poll(self._pending, user_site())

    def is_success(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return [] if self._pending is None else list(self._pending.results)

    def _source_rank(self) -> int:
        if self._pending is None or self._pending.source is None:
            raise RuntimeError("only a receive that has been waited for has a source rank")
        return self._pending.plan.group.ranks.index(self._pending.source)

    source_rank = _source_rank

    @_torch.hidden_from_dynamo
    def get_future(self) -> torch.futures.Future:
        """DDP waits for a collective's future out of our sight, so one that it may get is done."""
        future, pending = Future(self), self._pending
        if not (pending and pending.number) or (
            not pending.plan.is_p2p and _torch.may_be_read_by_ddp()
        ):
            future.wait()
        return future

    def complete(self) -> list[Tensor]:
        if self._pending is not None:
            self._engine.complete(self._pending, user_site())
        return self.result()


class Future(torch.futures.Future):
    """It blocks only when asked for its value, since the call's partners may not be posted yet."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def wait(self) -> Any:
        if not super().done():
            self.set_result(self._work.complete())
        return super().wait()

    value = wait

    def done(self) -> bool:
        return self._work.is_completed() and self.wait() is not None

    def then(self, callback: Any) -> torch.futures.Future:
        self.wait()
        result = super().then(callback)
        # Whoever waits for `result`, on any stream, is ordered after the callback.
        stream = torch.cpu.current_stream()
        if hasattr(stream, "synchronize"):
            stream.synchronize()
        return result

    def add_done_callback(self, callback: Any) -> None:
        self.wait()
        super().add_done_callback(callback)
