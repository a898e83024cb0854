"""Carry packets from one rank to another.

Note [Headers]
A receiver must know the shapes before it can post a receive. Microbatches come in runs of equal
shape, usually one run, or two if the batch does not divide. In each step, the first packet of a
run goes after a header, which holds its description and where the runs break. All the others
travel bare, one message for each tensor.
"""

import pickle
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core._torch import root_mesh
from hyper_parallel.core.pipeline.packet import Blank, Layout, Packet, Refusal, describe

HEADER_BYTES, LENGTH_BYTES = 512, 4


class Port:
    """This rank's end of the pipeline group: where received tensors are put."""

    def __init__(self, group: Any, device: torch.device, meshes: Sequence[DeviceMesh]) -> None:
        self.group, self.device, self.meshes = group, device, meshes
        self._found: dict[Any, DeviceMesh] = {}

    def send(self, tensor: Tensor, peer: int) -> tuple[dist.Work, Tensor]:
        dense = tensor.resolve_conj().resolve_neg().contiguous().to(self.device)
        return self.group.send([_as_real(dense)], peer, 0), dense

    def receive(self, tensor: Tensor, peer: int) -> dist.Work:
        return self.group.recv([_as_real(tensor)], peer, 0)

    def send_header(self, header: Any, peer: int) -> list[tuple[dist.Work, Tensor]]:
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


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Sender:
    """One step's packets from one stage to a neighbour on rank `peer`."""

    def __init__(self, port: Port, peer: int, what: str, breaks: Sequence[int] = ()) -> None:
        self.port, self.peer, self.what, self.breaks = port, peer, what, breaks
        self.announced: dict[int, Packet | Refusal] = {}
        self.in_flight: dict[int, list[tuple[dist.Work, Tensor]]] = {}

    def send(self, microbatch: int, packet: Packet | Refusal) -> None:
        description, tensors = describe(packet)
        run = bisect_right(self.breaks, microbatch)
        sent = self.in_flight[microbatch] = []
        if run not in self.announced:
            header = tuple(description), isinstance(packet, Refusal), self.breaks
            sent += self.port.send_header(header, self.peer)
            self.announced[run] = description
        elif description != self.announced[run]:
            raise ValueError(
                f"{self.what} are {description[0]} for microbatch {microbatch}, but were "
                f"{self.announced[run][0]} for an earlier one with inputs of the same shape. "
                "If they depend on the data, give the schedule dynamic_shapes=True"
            )
        sent += [self.port.send(tensor, self.peer) for tensor in tensors if tensor.numel()]

    def retire(self, microbatch: int) -> None:
        for work, _ in self.in_flight.pop(microbatch):
            work.wait()


class Receiver:
    """The other end of a `Sender`."""

    def __init__(self, port: Port, peer: int) -> None:
        self.port, self.peer = port, peer
        self.breaks: Sequence[int] = ()
        self.announced: dict[int, Packet | Refusal] = {}
        self.posted: dict[int, tuple[Packet | Refusal, list[Any], list[dist.Work]]] = {}

    def knows(self, microbatch: int) -> bool:
        return bisect_right(self.breaks, microbatch) in self.announced

    def post(self, microbatch: int) -> None:
        """Start receiving. This waits for a header unless the receiver `knows` the microbatch."""
        if not self.knows(microbatch):
            fields, is_refusal, self.breaks = self.port.receive_header(self.peer)
            kind = Refusal if is_refusal else Packet
            self.announced[bisect_right(self.breaks, microbatch)] = kind(*fields)
        description = self.announced[bisect_right(self.breaks, microbatch)]
        leaves, works = [], []
        for leaf in () if isinstance(description, Refusal) else description.leaves:
            if isinstance(leaf, Blank):
                leaf = torch.empty(leaf.shape, dtype=leaf.dtype, device=self.port.device)
                if leaf.numel():
                    works.append(self.port.receive(leaf, self.peer))
            leaves.append(leaf)
        self.posted[microbatch] = description, leaves, works

    def take(self, microbatch: int) -> Packet | Refusal:
        description, leaves, works = self.posted.pop(microbatch)
        if isinstance(description, Refusal):
            return description
        for work in works:
            work.wait()
        for position, blank in enumerate(description.leaves):
            if isinstance(blank, Blank) and blank.layout:
                leaves[position] = self.port.assemble(leaves[position], blank.layout)
        return Packet(leaves, description.differentiable, description.skeleton)
