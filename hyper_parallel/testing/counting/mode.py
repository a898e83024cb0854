"""The context manager that counts."""

import contextlib
from typing import Any

from torch import nn

from hyper_parallel.testing import _torch
from hyper_parallel.testing.calls import Call
from hyper_parallel.testing.counting import functional
from hyper_parallel.testing.counting.log import CommLog
from hyper_parallel.testing.counting.modules import ModuleTracker
from hyper_parallel.testing.counting.record import Record
from hyper_parallel.testing.intercept import observing


class CommMode(CommLog):
    """Counts this process's communication calls, on any thread, while it is entered.

    With `model`, each record also names the module that made the call.
    """

    def __init__(self, model: nn.Module | None = None) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"CommMode takes an nn.Module, not a {type(model).__name__}")
        super().__init__([], None)
        self._model = model
        self._tracker: ModuleTracker | None = None
        self._ranks: dict[Any, tuple[int, ...]] = {}
        self._hooks = contextlib.ExitStack()
        self._depth = 0

    def __enter__(self) -> "CommMode":
        if not self._depth:
            with contextlib.ExitStack() as hooks:
                if self._model is not None:
                    self._tracker = ModuleTracker(self._model)
                    self._names = self._tracker.names
                    hooks.enter_context(self._tracker.tracking())
                hooks.callback(self._ranks.clear)
                hooks.enter_context(functional.KEY_KERNELS.registered())
                hooks.enter_context(observing(self._add))
                self._hooks = hooks.pop_all()
        self._depth += 1
        self.records = []
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._hooks.close()

    def _add(self, call: Call) -> None:
        ranks = self._ranks.get(call.group)
        if ranks is None:
            ranks = self._ranks[call.group] = call.ranks
        backward_id = _torch.current_backward_id()
        peer = call.peer
        record = Record(
            call.kind,
            ranks,
            call.nbytes,
            call.dtype,
            "forward" if backward_id == -1 else "backward",
            self._tracker.current(backward_id) if self._tracker else None,
            ranks[peer] if peer is not None and 0 <= peer < len(ranks) else None,
            functional.running.key or call.operator,
            call.site,
        )
        self.records.append(record)
