"""Bring partitions of state to one device in turn, through two staging buffers.

    fetch stream     | 0 to A | 1 to B   |          | 2 to A   |          | 3 to B
    current stream            | update 0 | update 1 |          | update 2 |
    store stream                         | A to 0   | B to 1   |          | A to 2

Note [Staging buffers]
A and B are the halves of one storage, which stays but holds memory only during a step. The views
into them are therefore made once, and a packed transfer costs the host nothing per tensor.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_parallel.core import device
from hyper_parallel.core.optimizer.host_state import Fence, HostState, Piece
from hyper_parallel.core.shards import local

ALIGNMENT = 16  # Bytes. Accelerators' kernels vectorise only on aligned tensors.

Transfer = tuple[Tensor, Tensor]  # Host memory, and its place in a staging buffer.


class Staged(NamedTuple):
    """A piece of a parameter, with its state as the update sees it: local, and on the device."""

    param_id: int
    owner: HostState
    piece: Piece
    state: dict[str, Any]
    staging: dict[str, Tensor]  # The swapped part of `state`, flat.


Visit = tuple[list[Transfer], Callable[[], None]]  # What a partition moves, and its update.


class Partition:
    """Pieces of state, packed into one block of pinned memory per dtype."""

    def __init__(self, spans: Sequence[tuple[HostState, int, int]], target: torch.device) -> None:
        by_dtype = defaultdict(list)
        for span in spans:
            by_dtype[span[0].dtype].append(span)
        self._param_ids = [id(owner.param) for owner, _, _ in spans]
        self.nbytes = 0
        self._blocks: list[tuple[Tensor, int]] = []
        self._pieces: list[tuple[HostState, Piece]] = []
        for dtype, members in by_dtype.items():
            unit = max(1, ALIGNMENT // dtype.itemsize)
            # Key by key, so that the state of neighbouring parameters is one flat tensor.
            slots = defaultdict(list)
            for owner, start, stop in members:
                piece = Piece(start, stop, {})
                owner.pieces.append(piece)
                self._pieces.append((owner, piece))
                for key in owner.swapped:
                    slots[key].append((piece, -((start - stop) // unit) * unit))
            numel = sum(padded for slot in slots.values() for _, padded in slot)
            block, offset = device.pinned_empty(numel, dtype, target), 0
            for key, slot in slots.items():
                for piece, padded in slot:
                    piece.host[key] = block[offset : offset + piece.stop - piece.start]
                    offset += padded
            self._blocks.append((block, self.nbytes))
            self.nbytes += block.nbytes

    def has_any(self, active: Container[int]) -> bool:
        return any(param_id in active for param_id in self._param_ids)

    def stage(self, buffer: Tensor) -> tuple[list[Transfer], list[Staged]]:
        """Lay this partition over a staging buffer: the packed transfers, and the pieces."""
        packed = [
            (block, buffer[offset : offset + block.nbytes].view(block.dtype))
            for block, offset in self._blocks
        ]
        mirrors = {block.dtype: mirror for block, mirror in packed}
        staged = []
        for owner, piece in self._pieces:
            state = {key: local(owner[key]) for key in owner if key not in owner.swapped}
            staging = {}
            for key, host in piece.host.items():
                flat = mirrors[host.dtype].narrow(0, host.storage_offset(), len(host))
                state[key] = owner.order.unflatten(flat) if len(owner.pieces) == 1 else flat
                staging[key] = flat
            staged.append(Staged(id(owner.param), owner, piece, state, staging))
        return packed, staged


class Pager:
    """The partitions of one device, and the streams and buffers that move them."""

    def __init__(
        self, target: torch.device, partitions: list[Partition], fence: Fence, packed: bool
    ) -> None:
        self._device, self._partitions = target, partitions
        self._fence, self._packed = fence, packed
        self._fetch_stream = device.new_stream(target)
        self._store_stream = device.new_stream(target)
        self._shape = min(2, len(partitions)), max(partition.nbytes for partition in partitions)
        self.nbytes = self._shape[0] * self._shape[1]
        self._buffers: Tensor | None = None
        self._layouts: dict[tuple[Partition, int], tuple[list[Transfer], list[Staged]]] = {}

    def has_any(self, active: Container[int]) -> bool:
        return any(partition.has_any(active) for partition in self._partitions)

    @contextmanager
    def staging(self) -> Iterator[Tensor]:
        """The buffers, with memory behind them."""
        if (buffers := self._buffers) is None:
            buffers = torch.empty(self._shape, dtype=torch.uint8, device=self._device)
            self._buffers = buffers
        else:
            buffers.untyped_storage().resize_(self.nbytes)
        try:
            yield buffers
        except BaseException:
            # The traceback holds views of the buffers, so they must stay readable.
            self._buffers, self._layouts = None, {}
            raise
        buffers.untyped_storage().resize_(0)

    def stage(
        self, buffers: Tensor, active: Container[int]
    ) -> Iterator[tuple[list[Transfer], list[Staged]]]:
        """The transfers and pieces, partition by partition, of the parameters with these ids."""
        due = [partition for partition in self._partitions if partition.has_any(active)]
        for partition, side in zip(due, cycle((0, 1))):
            if (partition, side) not in self._layouts:
                self._layouts[partition, side] = partition.stage(buffers[side])
            transfers, pieces = self._layouts[partition, side]
            pieces = [piece for piece in pieces if piece.param_id in active]
            if not self._packed:
                transfers = [(s.piece.host[k], s.staging[k]) for s in pieces for k in s.staging]
            yield transfers, pieces

    def run(self, visits: list[Visit]) -> None:
        try:
            self._pipeline(visits)
        except BaseException:
            device.synchronize(self._device)  # Copies may be under way in either direction.
            raise

    def _pipeline(self, visits: list[Visit]) -> None:
        current = device.current_stream(self._device)
        # Earlier work may still use the buffers' memory, and includes the last step's write-back.
        fetched = self._fetch(visits[0][0], after=device.record_event(self._device, current))
        stored = None
        for turn, (transfers, update) in enumerate(visits):
            current.wait_event(fetched)
            if turn + 1 < len(visits):
                # The next partition takes the buffer that the previous one is leaving.
                fetched = self._fetch(visits[turn + 1][0], after=stored)
            try:
                update()
            finally:  # An update that fails half way has already changed some parameters.
                stored = self._store(transfers, after=device.record_event(self._device, current))
        current.wait_event(stored)  # The buffers' memory goes back to the current stream.
        self._fence.event = stored

    def _fetch(self, transfers: list[Transfer], after: device.Event | None) -> device.Event:
        if after is not None:
            self._fetch_stream.wait_event(after)
        with device.use_stream(self._device, self._fetch_stream):
            for host, staging in transfers:
                staging.copy_(host, non_blocking=True)
        return device.record_event(self._device, self._fetch_stream)

    def _store(self, transfers: list[Transfer], after: device.Event) -> device.Event:
        self._store_stream.wait_event(after)
        with device.use_stream(self._device, self._store_stream):
            for host, staging in transfers:
                host.copy_(staging, non_blocking=True)
        return device.record_event(self._device, self._store_stream)
