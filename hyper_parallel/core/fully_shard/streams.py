"""The side streams of a model, and every wait between them and the stream that computes.

Note [Who frees what]
A freed tensor goes straight back to the stream that allocated it. So a buffer that another stream
uses is dropped only once its own stream has been told to wait for that use.
"""

import torch
from torch import Tensor

from hyper_parallel.core import device as devices
from hyper_parallel.core.device import Event, Stream
from hyper_parallel.core.fully_shard.mesh import DataParallelMesh


class Streams:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.gather = devices.new_stream(device, priority=-1)
        self.scatter = devices.new_stream(device, priority=-1)
        # HSDP's all-reduce crosses other links than the next unit's reduce-scatter does.
        self.all_reduce = devices.new_stream(device)
        self._handle = devices.get_device_handle(device)
        self.use = self._handle.stream
        self._scattering: tuple[Tensor, Event] | None = None
        self._reducing: set[Stream] = set()
        self._offloading: set[Stream] = set()

    def record(self, stream: Stream) -> Event:
        event = self._handle.Event()  # `record_event` would look the handle up again.
        event.record(stream)
        return event

    def _compute(self) -> Stream:
        return self._handle.current_stream(self.device)

    def follow_optimizer(self) -> None:
        """Later gathers read the shards after whatever last wrote them."""
        self.gather.wait_stream(self._compute())

    def before_copy_out(self, gathered: Event) -> None:
        self._compute().wait_event(gathered)

    def after_copy_out(self, uploaded: Event | None) -> None:
        """The gather's buffer may now be dropped, and the host may write to offloaded shards."""
        self.gather.wait_stream(self._compute())
        if uploaded is not None:
            uploaded.synchronize()

    def free_scatter_input(self) -> None:
        """Before the next is allocated, so that one at a time is alive."""
        if self._scattering is not None:
            self._compute().wait_event(self._scattering[1])
            self._scattering = None

    def before_scatter(self) -> None:
        self.scatter.wait_stream(self._compute())

    def after_scatter(self, gradients: Tensor) -> None:
        self._scattering = gradients, self.record(self.scatter)

    def finishing(self, shard: Tensor, mesh: DataParallelMesh, offloaded: bool) -> Stream:
        """The stream on which to turn a reduce-scatter's `shard` into `.grad`."""
        stream = self.all_reduce if mesh.replicate else self.scatter
        if mesh.replicate:
            stream.wait_stream(self.scatter)
        if mesh.replicate or mesh.size == 1:  # Another stream allocated it.
            devices.record_stream(shard, stream)
        (self._offloading if offloaded else self._reducing).add(stream)
        return stream

    def wait_for_gradients(self) -> None:
        self.free_scatter_input()
        for stream in self._reducing:
            self._compute().wait_stream(stream)
        for stream in self._offloading:
            self.record(stream).synchronize()
        self._reducing, self._offloading = set(), set()
