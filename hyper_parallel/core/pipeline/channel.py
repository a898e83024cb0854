"""Carry packets from one stage to its neighbour on another rank.

Note [Headers]
A receiver must know the shapes before it can post a receive. Microbatches come in runs of equal
shape, usually one run, or two if the batch does not divide. A header describes a run and says
where the runs break. Both ends remember it, so later steps send one message for each tensor and
nothing else.

In each step the receiver posts for what it remembers, and looks at the first packet of each run
before it posts anything more. If the run has changed, that packet is a decoy of the old shapes,
and a new header and the real packet follow. A decoy starts with the mark from the latest header:
96 random bits that serve once, so data cannot pass for one. A packet with no room for a mark gets
a header in every step.
"""

import math
import secrets
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.pipeline.packet import Blank, Packet, Refusal, Result, describe
from hyper_parallel.core.pipeline.port import Parcel, Port

MARK_BYTES = 16


class Channel:
    """What both ends remember. `port` and `peer` are this end's."""

    def __init__(self, port: Port, peer: int) -> None:
        self.port, self.peer = port, peer
        self.breaks: Sequence[int] = ()
        self._mark = b""
        self._descriptions: dict[int, Result] = {}
        self._settled: set[int] = set()  # the runs known to hold for this step

    def begin_step(self) -> None:
        self._settled.clear()

    def knows(self, microbatch: int) -> bool:
        return bisect_right(self.breaks, microbatch) in self._settled

    def _learn(self, microbatch: int, header: tuple[Any, ...]) -> None:
        fields, is_refusal, breaks, self._mark = header
        if breaks != self.breaks:
            self.breaks, self._descriptions = breaks, {}
        kind = Refusal if is_refusal else Packet
        self._descriptions[bisect_right(breaks, microbatch)] = kind(*fields)

    def _remembered(self, microbatch: int) -> Any:
        return self._descriptions.get(bisect_right(self.breaks, microbatch))

    def _settle(self, microbatch: int) -> None:
        self._settled.add(bisect_right(self.breaks, microbatch))

    def _allocate(self, description: Result) -> tuple[list[Any], list[Tensor]]:
        """Leaves that fit `description`, and those of them that take a message."""
        leaves, tensors = [], []
        for leaf in () if isinstance(description, Refusal) else description.leaves:
            if isinstance(leaf, Blank):
                leaf = torch.empty(leaf.shape, dtype=leaf.dtype, device=self.port.device)
                if leaf.numel():
                    tensors.append(leaf)
            leaves.append(leaf)
        return leaves, tensors


class Sender(Channel):
    def __init__(self, port: Port, peer: int, what: str) -> None:
        super().__init__(port, peer)
        self.what = what
        self._in_flight: dict[int, list[Parcel]] = {}

    def send(self, microbatch: int, packet: Result, breaks: Sequence[int] = ()) -> None:
        """`breaks` must be the same throughout a step."""
        description, tensors = describe(packet)
        remembered = self._remembered(microbatch)
        sent = self._in_flight[microbatch] = []
        if not self.knows(microbatch):
            carrier = _carrier(remembered)
            if carrier is None or (description, breaks) != (remembered, self.breaks):
                if carrier is not None:
                    sent += self._send_decoy(remembered, carrier)
                mark = secrets.token_urlsafe(12).encode()  # as ASCII, it is a NaN in no dtype
                header = tuple(description), isinstance(packet, Refusal), breaks, mark
                sent += self.port.send_header(header, self.peer)
                self._learn(microbatch, header)
            self._settle(microbatch)
        elif description != remembered:
            raise ValueError(
                f"{self.what} are {description[0]} for microbatch {microbatch}, but were "
                f"{remembered[0]} for an earlier one with inputs of the same shape. "
                "If they depend on the data, give the schedule dynamic_shapes=True"
            )
        sent += [self.port.send(tensor, self.peer) for tensor in tensors if tensor.numel()]

    def retire(self, microbatch: int) -> None:
        self.port.wait(self._in_flight.pop(microbatch))

    def _send_decoy(self, description: Packet, carrier: int) -> list[Parcel]:
        leaves, tensors = self._allocate(description)
        for tensor in tensors:
            tensor.zero_()
        _front(leaves[carrier]).copy_(torch.tensor(list(self._mark), dtype=torch.uint8))
        return [self.port.send(tensor, self.peer) for tensor in tensors]


class Receiver(Channel):
    def __init__(self, port: Port, peer: int) -> None:
        super().__init__(port, peer)
        self._posted: dict[int, tuple[Result, list[Any], list[Parcel]]] = {}

    def post(self, microbatch: int) -> None:
        """Start receiving. This waits for the sender unless the receiver `knows` the microbatch."""
        if self.knows(microbatch):
            self._post(microbatch)
            return
        if not self._arrives_unchanged(microbatch):
            self._learn(microbatch, self.port.receive_header(self.peer))
            self._post(microbatch)
        self._settle(microbatch)

    def take(self, microbatch: int) -> Result:
        description, leaves, parcels = self._posted.pop(microbatch)
        if isinstance(description, Refusal):
            return description
        self.port.wait(parcels)
        for position, blank in enumerate(description.leaves):
            if isinstance(blank, Blank) and blank.layout:
                leaves[position] = self.port.assemble(leaves[position], blank.layout)
        return Packet(leaves, description.differentiable, description.skeleton)

    def _post(self, microbatch: int) -> None:
        description = self._remembered(microbatch)
        leaves, tensors = self._allocate(description)
        parcels = [self.port.receive(tensor, self.peer) for tensor in tensors]
        self._posted[microbatch] = description, leaves, parcels

    def _arrives_unchanged(self, microbatch: int) -> bool:
        carrier = _carrier(self._remembered(microbatch))
        if carrier is None:
            return False
        self._post(microbatch)
        _, leaves, parcels = self._posted[microbatch]
        self.port.wait(parcels)
        if bytes(_front(leaves[carrier]).tolist()) != self._mark:
            return True
        del self._posted[microbatch]
        return False


def _carrier(description: Result | None) -> int | None:
    """The position of the first leaf that can hold a mark."""
    for position, leaf in enumerate(description.leaves if isinstance(description, Packet) else ()):
        holds_any_bytes = isinstance(leaf, Blank) and leaf.dtype is not torch.bool
        if holds_any_bytes and math.prod(leaf.shape) * leaf.dtype.itemsize >= MARK_BYTES:
            return position
    return None


def _front(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)[:MARK_BYTES]
