"""A unit's one all-gather: the shards go into one buffer, and come out as whole parameters."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel.core import _torch
from hyper_parallel.core.device import Event
from hyper_parallel.core.dtensor.dtensor import local_of
from hyper_parallel.core.fully_shard.hsdp_param import HSDPParam
from hyper_parallel.core.fully_shard.mesh import DataParallelMesh
from hyper_parallel.core.fully_shard.pairing import Pairing
from hyper_parallel.core.fully_shard.streams import Streams

_VOTE_BYTES = 16  # Keeps every rank's row aligned as it was.


class Gathering(NamedTuple):
    buffer: Tensor | None = None  # None on a mesh with one shard, which has nothing to wait for.
    done: Event = None
    uploaded: Event = None


class Gatherer:
    def __init__(self, params: list[HSDPParam], mesh: DataParallelMesh, pairing: Pairing) -> None:
        self.params = params
        self.mesh = mesh
        self.pairing = pairing
        self.is_offloaded = any(param.offload for param in params)
        self.storage_ids: set[int] = set()
        self.any_voted: Tensor | None = None  # Left on the device: reading it stalls the host.

    def _shards(self) -> list[Tensor]:
        shards = []
        is_planned = True
        for param in self.params:
            param.follow_replacement()
            shard = local_of(param.sharded)
            shards.append(shard)
            is_planned &= shard.dtype is param.dtype
            if shard.is_meta:
                raise RuntimeError(
                    f"parameter '{param.name}' is still on the meta device; call "
                    "to_empty(device=...) on the model, then initialise or load its weights"
                )
        if not is_planned:
            self._plan()
        return shards

    def _plan(self) -> None:
        for param in self.params:
            if param.dtype != param.sharded.dtype:
                param.make_unsharded()
        self.storage_ids = {id(param.storage) for param in self.params}
        # Parameters of several dtypes travel together as bytes.
        dtypes = {param.rows.dtype for param in self.params}
        self._as_bytes = len(dtypes) > 1
        self._dtype = torch.uint8 if self._as_bytes else dtypes.pop()
        self._widths = [
            param.width * param.rows.itemsize // self._dtype.itemsize for param in self.params
        ]
        self._width = sum(self._widths)
        self._targets = [param.rows for param in self.params]
        self._is_direct = not self._as_bytes and not any(param.dim for param in self.params)

    def start(self, streams: Streams, vote: bool | None = None) -> Gathering:
        """A `vote`, which all ranks or none give, rides at the end of this rank's row."""
        shards = self._shards()
        axis = self.mesh.shard
        if axis.size == 1:
            return Gathering()
        self.pairing.before_gather(axis.group)
        uploaded = None
        with streams.use(streams.gather):
            if self.is_offloaded:
                shards = [upload(shard, self.mesh.device) for shard in shards]
                uploaded = streams.record(streams.gather)
            pieces = []
            for param, shard in zip(self.params, shards, strict=True):
                row = param.to_row(shard)
                pieces += [_bytes(p.to(param.rows.dtype)) for p in row] if self._as_bytes else row
            width = self._width
            if vote is not None:
                pieces.append(pieces[0].new_full([_VOTE_BYTES // self._dtype.itemsize], vote))
                width += len(pieces[-1])
            buffer = torch.empty(axis.size * width, dtype=self._dtype, device=streams.device)
            start = axis.group_ranks[axis.position] * width
            mine = buffer[start : start + width]
            torch.cat(pieces, out=mine)
            _torch.all_gather_into(buffer, mine, axis.group)
        return Gathering(buffer, streams.record(streams.gather), uploaded)

    def restart(self, streams: Streams, part: Tensor, group: dist.ProcessGroup) -> Gathering:
        """The same buffer again, from the parts of it that the ranks of `group` kept."""
        with streams.use(streams.gather):
            buffer = part.new_empty(group.size() * len(part))
            _torch.all_gather_into(buffer, part, group)
        return Gathering(buffer, streams.record(streams.gather))

    def finish(
        self, streams: Streams, gathering: Gathering, keep_for: dist.ProcessGroup | None
    ) -> Tensor | None:
        """Fill the parameters. With `keep_for`, return this rank's part for `restart`."""
        for param in self.params:
            param.storage.resize_(param.nbytes)
        buffer = gathering.buffer
        if buffer is None:
            for param in self.params:
                param.values.copy_(local_of(param.sharded))
            return None
        streams.before_copy_out(gathering.done)
        rows = buffer.view(self.mesh.shard.size, -1)
        if rows.shape[1] > self._width:
            self.any_voted = rows[:, self._width].any()
            rows = rows[:, : self._width]
        self._copy_out(rows)
        part = buffer.view(keep_for.size(), -1)[keep_for.rank()].clone() if keep_for else None
        streams.after_copy_out(gathering.uploaded)
        return part

    def _copy_out(self, rows: Tensor) -> None:
        if not self.mesh.is_in_group_order:
            rows = rows[self.mesh.shard.group_ranks]
        if self._is_direct:
            torch.split_with_sizes_copy(rows, self._widths, 1, out=self._targets)
            return
        for param, columns in zip(self.params, rows.split_with_sizes(self._widths, 1), strict=True):
            target = torch.empty_like(param.rows) if param.dim else param.rows
            target.view(rows.dtype).copy_(columns)
            if param.dim:
                param.values.copy_(param.from_rows(target.view(-1), param.shape))


def upload(host: Tensor, device: torch.device) -> Tensor:
    return torch.empty_like(host, device=device).copy_(host, non_blocking=True)


def _bytes(flat: Tensor) -> Tensor:
    return flat.view(torch.uint8) if len(flat) else flat.new_empty(0, dtype=torch.uint8)
