"""Send and receive tensors and headers on the pipeline group."""

import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core._torch import can_batch, post_together, root_mesh
from hyper_parallel.core.pipeline.packet import Layout

HEADER_BYTES, LENGTH_BYTES = 512, 4


class Parcel:
    """One send or receive. It keeps its tensor alive."""

    pending: list[Any] | None = None
    """Once it has started, its work, until it or another parcel of its batch is waited for."""

    def __init__(self, call: Any, tensor: Tensor, peer: int) -> None:
        self.call = call, torch.view_as_real(tensor) if tensor.is_complex() else tensor, peer


class Port:
    """This rank's end of the pipeline group. Sends and receives start together, at `flush`."""

    def __init__(self, group: Any, device: torch.device, meshes: Sequence[DeviceMesh]) -> None:
        self.group, self.device, self.meshes = group, device, meshes
        self._found: dict[Any, DeviceMesh] = {}
        self._queued: list[Parcel] = []

    @property
    def keeps_order(self) -> bool:
        """Whether a send or receive may hold up those that are posted after it."""
        return self.device.type != "cpu" or can_batch(self.group, self.device)

    def send(self, tensor: Tensor, peer: int) -> Parcel:
        if tensor.is_conj() or tensor.is_neg() or tensor.device != self.device:
            tensor = tensor.resolve_conj().resolve_neg().to(self.device)
        self._queued.append(Parcel(self.group.send, tensor.contiguous(), peer))
        return self._queued[-1]

    def receive(self, tensor: Tensor, peer: int) -> Parcel:
        self._queued.append(Parcel(self.group.recv, tensor, peer))
        return self._queued[-1]

    def flush(self) -> None:
        if parcels := self._queued:
            self._queued = []
            works = post_together(self.group, self.device, [parcel.call for parcel in parcels])
            for parcel, pending in zip(parcels, works, strict=True):
                parcel.pending = pending

    def wait(self, parcels: Iterable[Parcel]) -> None:
        for parcel in parcels:
            if parcel.pending is None:
                self.flush()
            if parcel.pending:
                parcel.pending.pop().wait()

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
        self.wait([self.receive(buffer, peer)])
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
