"""Give `torch.cpu`'s empty streams and events the methods and the meaning of CUDA's.

The methods go on torch's own classes, so that streams made or imported earlier have them too. They
order nothing until a `Device` is active.
"""

import bisect
import threading
import time
from typing import Any, ClassVar

import torch

from hyper_parallel.testing._torch import (
    current_autograd_node,
    current_backward_id,
    next_node_number,
    node_number,
)
from hyper_parallel.testing.sanitize.clocks import Moment, Timeline, finish
from hyper_parallel.testing.sanitize.patching import Announced, Patch, StandIn
from hyper_parallel.testing.sanitize.storages import Storages
from hyper_parallel.testing.sanitize.tensors import plain_tensors, storage_of
from hyper_parallel.testing.source import user_site

_DEFAULT_STREAM = torch.cpu.current_stream()
_OUTSIDE_BACKWARD = -1


class Device:
    """The simulated accelerator of one test, driven by the thread that made it."""

    active: ClassVar["Device | None"] = None

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.default = self.current = Timeline("the default stream")
        self.streams: dict[object, Timeline] = {_DEFAULT_STREAM: self.default}
        self.queues: dict[object, Timeline] = {}
        self.storages = Storages(self)
        # For each open stream context: the stream before it, and the backward pass that opened it.
        self._contexts: list[tuple[Timeline, int]] = []
        # Autograd's nodes from `_first_nodes[i]` on were made on `_node_streams[i]`.
        self._first_nodes = [0]
        self._node_streams = [self.default]
        self.autograd_left_default = False
        self._switch(self.timeline(torch.cpu.current_stream()))

    def timeline(self, stream: object) -> Timeline:
        """The timeline of `stream`, or of the current one for None."""
        if stream is None:
            return self.current
        if stream not in self.streams:
            name = f"stream {len(self.streams)}"
            self.streams[stream] = Timeline(name, getattr(stream, "_created", None))
        return self.streams[stream]

    def synchronize(self, device: object = None) -> None:
        finish({line: line.now for line in (*self.streams.values(), *self.queues.values())})

    def enter(self, stream: object) -> None:
        self._contexts.append((self.current, current_backward_id()))
        self._switch(self.timeline(stream))

    def leave(self) -> None:
        self._switch(self._contexts.pop()[0] if self._contexts else self.default)

    def _switch(self, timeline: Timeline) -> None:
        number = next_node_number()
        if number == self._first_nodes[-1]:
            del self._first_nodes[-1], self._node_streams[-1]
        elif self.current is not self.default:
            self.autograd_left_default = True
        if not self._node_streams or self._node_streams[-1] is not timeline:
            self._first_nodes.append(number)
            self._node_streams.append(timeline)
        self.current = timeline

    def forward_stream(self) -> Timeline | None:
        """In backward, the other stream on which an accelerator's autograd would run this node."""
        node = current_autograd_node()
        opened_in = self._contexts[-1][1] if self._contexts else _OUTSIDE_BACKWARD
        if node is None or opened_in == current_backward_id():
            return None
        number = node_number(node)
        if number >= next_node_number():  # A leaf's node has no number of its own.
            return None
        origin = self._node_streams[bisect.bisect_right(self._first_nodes, number) - 1]
        return None if origin is self.current else origin


def _moment(stream: object) -> Moment:
    return Device.active.timeline(stream).moment() if Device.active else {}


def _wait(stream: object, moment: Moment) -> None:
    if Device.active:
        Device.active.timeline(stream).wait(moment)


def _require(value: object, cls: type) -> None:
    if not isinstance(value, cls):
        raise TypeError(f"expected a torch.cpu.{cls.__name__}, not {type(value).__name__}")


class _Stream:
    device = torch.device("cpu")
    priority = 0

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.priority = priority
        if Device.active:
            self._created = user_site()
            Device.active.timeline(self)

    def wait_stream(self, stream: Any) -> None:
        _require(stream, torch.cpu.Stream)
        _wait(self, _moment(stream))

    def wait_event(self, event: Any) -> None:
        if event is not None:  # What torch's own stub of `record_event` returns.
            _require(event, torch.cpu.Event)
            event.wait(self)

    def record_event(self, event: Any = None) -> Any:
        event = torch.cpu.Event() if event is None else event
        event.record(self)
        return event

    def synchronize(self) -> None:
        finish(_moment(self))

    def query(self) -> bool:
        self.synchronize()
        return True

    def __enter__(self) -> Any:
        context = torch.cpu.stream(self)  # type: ignore[arg-type]
        vars(self).setdefault("_contexts", []).append(context)
        context.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        vars(self)["_contexts"].pop().__exit__(*exception)


class _Event:
    _recorded: Moment = {}  # noqa: RUF012  (replaced, never changed)
    _time = 0.0

    def __init__(
        self,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> None:
        pass

    def record(self, stream: Any = None) -> None:
        self._recorded = _moment(stream)
        self._time = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        _wait(stream, self._recorded)

    def synchronize(self) -> None:
        finish(self._recorded)

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "_Event") -> float:
        return (end_event._time - self._time) * 1000


class _RecordStream(StandIn):
    def __call__(self, tensor: torch.Tensor, stream: Any) -> None:
        if not isinstance(stream, torch.cpu.Stream):
            self.original(tensor, stream)
        elif device := Device.active:
            for plain in plain_tensors(tensor):
                if (storage := storage_of(plain)) is not None:
                    device.storages.record_stream(storage, device.timeline(stream))


def _own_device() -> Device | None:
    device = Device.active
    return device if device and device.thread == threading.get_ident() else None


def _entering(context: torch.cpu.StreamContext) -> None:
    if context.stream is not None and (device := _own_device()):
        device.enter(context.stream)


def _leaving(context: torch.cpu.StreamContext, *exception: object) -> None:
    if context.stream is not None and (device := _own_device()):
        device.leave()


def _members(source: type, target: type) -> list[Patch]:
    methods = ("__init__", "__enter__", "__exit__")
    return [
        (target, name, value)
        for name, value in vars(source).items()
        if name in methods or not name.startswith("__")
    ]


_Context = torch.cpu.StreamContext

STREAM_PATCHES: list[Patch] = [
    *_members(_Stream, torch.cpu.Stream),
    *_members(_Event, torch.cpu.Event),
    (_Context, "__enter__", Announced(_Context.__enter__, _entering)),
    (_Context, "__exit__", Announced(_Context.__exit__, _leaving)),
    (torch.cpu, "default_stream", lambda device=None: _DEFAULT_STREAM),
    (torch.Tensor, "record_stream", _RecordStream(torch.Tensor.record_stream)),
]

# Only for a CPU rank. Torch's FSDP2 asks `torch.accelerator` for a stream whatever its device.
ACCELERATOR_PATCHES: list[Patch] = [
    (torch.accelerator, "current_stream", torch.cpu.current_stream),
    (torch.accelerator, "synchronize", lambda device=None: torch.cpu.synchronize(device)),
]
