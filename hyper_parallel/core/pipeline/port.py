"""Send and receive tensors and headers on the pipeline group."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core._torch import post_together, root_mesh
from hyper_parallel.core.pipeline.packet import Layout

HEADER_BYTES, LENGTH_BYTES = 512, 4


class Parcel:
    """One send or receive. It keeps its tensor until it has been waited for."""

    work: Any = None

    def __init__(self, port: "Port", post: Callable[[], Any]) -> None:
        self.port, self.post = port, post

    def wait(self) -> None:
        """Call this once: gloo's works cannot be waited for twice."""
        if self.work is None:
            self.port.flush()
        self.work.wait()


class Port:
    """This rank's end of the pipeline group. Sends and receives start together, at `flush`."""

    def __init__(self, group: Any, device: torch.device, meshes: Sequence[DeviceMesh]) -> None:
        self.group, self.device, self.meshes = group, device, meshes
        self._found: dict[Any, DeviceMesh] = {}
        self._queued: list[Parcel] = []

    def send(self, tensor: Tensor, peer: int) -> Parcel:
        dense = tensor.resolve_conj().resolve_neg().contiguous().to(self.device)
        return self._queue(self.group.send, dense, peer)

    def receive(self, tensor: Tensor, peer: int) -> Parcel:
        return self._queue(self.group.recv, tensor, peer)

    def _queue(self, call: Any, tensor: Tensor, peer: int) -> Parcel:
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        parcel = Parcel(self, partial(call, [real], peer, 0))
        self._queued.append(parcel)
        return parcel

    def flush(self) -> None:
        if parcels := self._queued:
            self._queued = []
            works = post_together(self.group, self.device, [parcel.post for parcel in parcels])
            for parcel, work in zip(parcels, works, strict=True):
                parcel.work = work

    def send_header(self, header: Any, peer: int) -> list[Parcel]:
        body = pickle.dumps(header)
        data = (len(body).to_bytes(LENGTH_BYTES, "little") + body).ljust(HEADER_BYTES, b"\0")
        return [
            self.send(torch.frombuffer(bytearray(part), dtype=torch.uint8), peer)
            for part in (data[:HEADER_BYTES], data[HEADER_BYTES:])
            if part
        ]

    def receive_header(self, peer: int) -> Any:
        data = self._receive_bytes(HEADER_BYTES, peer)
        overflow = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES], "little") - HEADER_BYTES
        if overflow > 0:
            data += self._receive_bytes(overflow, peer)
        return pickle.loads(data[LENGTH_BYTES:])

    def _receive_bytes(self, count: int, peer: int) -> bytes:
        buffer = torch.empty(count, dtype=torch.uint8, device=self.device)
        self.receive(buffer, peer).wait()
        return bytes(buffer.tolist())

    def assemble(self, local: Tensor, layout: Layout) -> Tensor:
        key = layout.axes, layout.mesh_shape
        if key not in self._found:
            self._found[key] = self._find_mesh(*key)
        stride = torch.empty(layout.shape, device="meta").stride()
        return layout.kind.from_local(
            local,
            self._found[key],
            layout.placements,
            run_check=False,
            shape=layout.shape,
            stride=stride,
        )

    def _find_mesh(self, axes: tuple[str, ...] | None, shape: tuple[int, ...]) -> DeviceMesh:
        for mesh in (*self.meshes, *map(root_mesh, self.meshes)):
            if axes and set(axes) < set(mesh.mesh_dim_names or ()):
                mesh = mesh[axes]
            if (mesh.mesh_dim_names, tuple(mesh.shape)) == (axes, shape):
                return mesh
        raise ValueError(
            f"a DTensor arrived from a mesh of shape {shape} with axes {axes}, and no parameter "
            "of this rank is on such a mesh: name it with PipelineStage(..., mesh=)"
        )
