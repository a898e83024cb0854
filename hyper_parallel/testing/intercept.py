"""The one point that all communication passes: a kernel on each `c10d::` operator.

The kernels exist only while somebody observes or answers, and cost other operators nothing.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hyper_parallel.testing import _torch
from hyper_parallel.testing.calls import DESCRIBERS, Call
from hyper_parallel.testing.kernels import Kernels
from hyper_parallel.testing.source import user_site

Observer = Callable[[Call], None]
# Returns a boxed `Work`, or None to leave the call to the group's own backend.
Answerer = Callable[[Call], Any]


class _Thread(threading.local):
    unobserved = False


_thread = _Thread()
_observers: list[Observer] = []
_answerers: list[Answerer] = []


def _kernel(name: str) -> Callable[..., Any]:
    packet = getattr(torch.ops.c10d, name)
    describe = DESCRIBERS[name]
    results = _torch.result_count(packet)

    @_torch.hidden_from_dynamo
    def kernel(keys: Any, *args: Any) -> Any:
        if _torch.is_meta(keys):
            return _torch.redispatch(packet, keys, args)
        call = describe(*args)
        call.operator = packet
        call.site = user_site()
        if _observers and not _thread.unobserved:
            for observer in tuple(_observers):
                observer(call)
        for answer in _answerers:
            work = answer(call)
            if work is not None:
                return (None, work, (args[0], work))[results]
        result = _torch.redispatch(packet, keys, args)
        if call.on_done:
            call.on_done()
        return result

    return kernel


_KERNELS = Kernels({getattr(torch.ops.c10d, name).default: _kernel(name) for name in DESCRIBERS})


@contextlib.contextmanager
def _registered(listeners: list[Any], listener: Any) -> Iterator[None]:
    with _KERNELS.registered():
        listeners.append(listener)
        try:
            yield
        finally:
            listeners.remove(listener)


def observing(observer: Observer) -> contextlib.AbstractContextManager[None]:
    """Show `observer` each call, from any thread, just before it is made."""
    return _registered(_observers, observer)


def answering(answerer: Answerer) -> contextlib.AbstractContextManager[None]:
    """Offer `answerer` each call before the group's own backend gets it."""
    return _registered(_answerers, answerer)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keep this thread's calls out of counts and reports: they are the harness's own."""
    before, _thread.unobserved = _thread.unobserved, True
    try:
        yield
    finally:
        _thread.unobserved = before
