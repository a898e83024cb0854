"""The parameters of one `fully_shard` call, which are gathered, freed and reduced together."""

import enum
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyper_parallel.core import _torch
from hyper_parallel.core.dtensor.dtensor import local_of
from hyper_parallel.core.fully_shard.gather import Gatherer, Gathering
from hyper_parallel.core.fully_shard.hsdp_param import HSDPParam
from hyper_parallel.core.fully_shard.mesh import DataParallelMesh
from hyper_parallel.core.fully_shard.optimizers import optimizer_watch
from hyper_parallel.core.fully_shard.pairing import Pairing
from hyper_parallel.core.fully_shard.policies import MixedPrecisionPolicy
from hyper_parallel.core.fully_shard.reduce import Reducer
from hyper_parallel.core.fully_shard.streams import Streams


class State(enum.Enum):
    """What holds memory beside the shards."""

    SHARDED = "nothing, or the part of a gather that is kept for backward"
    GATHERING = "the all-gather's buffer"
    UNSHARDED = "the whole parameters"


class Unit:
    def __init__(
        self,
        modules: list[nn.Module],
        params: list[HSDPParam],
        mesh: DataParallelMesh,
        mp_policy: MixedPrecisionPolicy,
        streams: Streams,
    ) -> None:
        self.modules = modules
        self.params = params
        self.mesh = mesh
        self.mp_policy = mp_policy
        self.streams = streams
        self.is_root = True
        self.pairing = Pairing(mesh)

        self.reshard_after_forward: bool | None = None
        self.reshard_group: dist.ProcessGroup | None = None
        self.reshard_after_backward = True
        self.requires_gradient_sync = True
        self.requires_all_reduce = True
        self.divide_factor = float(mesh.size)
        self.forward_prefetch: list[Unit] = []
        self.backward_prefetch: list[Unit] = []

        self.state = State.SHARDED
        self.running_calls = 0
        self.holds = 0
        # Of a list, the members that have yet to run on the parameters now gathered.
        self.members_to_run: set[nn.Module] = set()
        # Set alike on all ranks, whichever gradients they then compute.
        self.owes_reduction = False
        # The graph that a backward builds under `create_graph` reads the parameters, unhooked.
        self.awaits_double_backward = False
        # Set while it is gathered for a checkpoint. See Note [Checkpoints] in checkpoints.py.
        self.on_recomputation: Callable[..., None] | None = None
        self._gatherer = Gatherer(params, mesh, self.pairing)
        self._gathering: Gathering | None = None
        self._kept_part: Tensor | None = None
        self._gathered_version: tuple[int, int] | None = None
        self._optimizers = optimizer_watch()
        self._reducers: dict[tuple[Any, ...], Reducer] = {}

    @property
    def reshards_between_passes(self) -> bool:
        return (
            not self.is_root if self.reshard_after_forward is None else self.reshard_after_forward
        )

    def is_trainable(self) -> bool:
        return any(param.sharded.requires_grad for param in self.params)

    def owns_memory_of(self, tensor: Tensor) -> bool:
        local = local_of(tensor)
        is_dense = local.layout == torch.strided
        return is_dense and id(local.untyped_storage()) in self._gatherer.storage_ids

    def prefetch(self) -> None:
        if self.state is State.SHARDED:
            self.streams.follow_optimizer()
            self._start_gather()

    def _start_gather(self, vote: bool | None = None) -> None:
        if self._kept_part is not None and self.reshard_group is not None:
            self._gathering = self._gatherer.restart(
                self.streams, self._kept_part, self.reshard_group
            )
        elif self.params:
            self._gathering = self._gatherer.start(self.streams, vote)
            self._gathered_version = None
        self.state = State.GATHERING

    def unshard(self, keep_part: bool = False) -> None:
        """Give the modules their whole parameters."""
        if self.state is State.SHARDED:
            self._start_gather()
        if self._gathering is not None:
            group = self.reshard_group if keep_part else None
            self._kept_part = self._gatherer.finish(self.streams, self._gathering, group)
            self._gathering = None
            for param in self.params:
                param.show(param.unsharded)
        self.state = State.UNSHARDED

    def unshard_with_vote(self, vote: bool, keep_part: bool) -> Tensor | None:
        """Also whether any rank's `vote` is true, if a new all-gather can carry it."""
        is_new = not self._has_copy()
        self._gatherer.any_voted = None
        if is_new:
            self._start_gather(vote)
        self.unshard(keep_part)
        return self._gatherer.any_voted if is_new else None

    def prepare_forward(self) -> None:
        for param in self.params:
            param.match_requires_grad()
        if self.holds or not self.requires_gradient_sync or self.mp_policy.reduce_dtype is not None:
            self.note_accumulation()

    def note_accumulation(self) -> None:
        for param in self.params:
            param.set_accumulating(self.holds > 0 or not self.requires_gradient_sync)

    def reshard(self, keep_part: bool = False) -> None:
        """Free the whole parameters, unless a forward or a hold is using them."""
        if self.running_calls or self.holds:
            return
        if self.state is State.GATHERING:
            self.unshard()
        if self.state is State.UNSHARDED:
            for param in self.params:
                param.follow_replacement()
                param.follow_freezing()
                param.show(param.sharded)
                param.storage.resize_(0)
        if not keep_part:
            self._kept_part = None
        self.members_to_run.clear()
        self.awaits_double_backward = False
        self.on_recomputation = None
        self.state = State.SHARDED

    def _has_copy(self) -> bool:
        return self.state is not State.SHARDED or self._kept_part is not None

    def date_copy(self) -> None:
        """Before leaving a gathered copy for later. One that has no date counts as stale."""
        if self._gathered_version is None and self._has_copy():
            self._gathered_version = self._version()

    def drop_stale_copy(self) -> None:
        """Reshard if the shards have changed since they were gathered."""
        if self._has_copy() and not self.holds and self._gathered_version != self._version():
            self.reshard()

    def prefetch_for_forward(self) -> None:
        self.drop_stale_copy()
        self.prefetch()
        self.date_copy()

    def _version(self) -> tuple[int, int]:
        writes, steps = 0, 0
        with _torch.no_torch_function():
            for param in self.params:
                shard = param.sharded
                writes += _torch.write_count(shard) + _torch.write_count(local_of(shard))
                steps = self._optimizers.steps if shard.requires_grad else steps
        return writes, steps

    def finish_forward(self, expects_backward: bool) -> None:
        # A root is left gathered by default only for the sake of its backward.
        is_idle = self.reshard_after_forward is None and not expects_backward
        if (self.reshards_between_passes or is_idle) and not self.awaits_double_backward:
            self.reshard(keep_part=expects_backward)

    def reshard_in_backward(self) -> None:
        self.awaits_double_backward |= torch.is_grad_enabled()
        if not self.awaits_double_backward:
            self.reshard()

    def finish_backward(self) -> None:
        if self.holds:
            return
        self.on_recomputation = None
        self.members_to_run.clear()  # Of a recomputation, which may stop early.
        if self.reshard_after_backward or self.state is State.GATHERING:
            self.reshard_in_backward()
        self.date_copy()
        self.reduce_gradients()

    def reduce_gradients(self) -> None:
        if not self.requires_gradient_sync:
            return
        if self.owes_reduction or any(param.has_gradient() for param in self.params):
            self.owes_reduction = False
            if params := [p for p in self.params if p.unsharded.requires_grad or p.has_gradient()]:
                key = tuple([(param, param.dtype) for param in params])
                if key not in self._reducers:
                    self._reducers[key] = Reducer(params, self.mesh, self.pairing)
                with torch.no_grad():
                    reducer = self._reducers[key]
                    reducer.reduce(self.streams, self.divide_factor, self.requires_all_reduce)
        if self.requires_all_reduce:
            for reducer in self._reducers.values():
                reducer.flush(self.streams, self.divide_factor)

    def drop_gradients(self) -> None:
        """Forget all that has not reached the shards' `.grad`."""
        self.owes_reduction = False
        for param in self.params:
            param.drop_gradient()
        for reducer in self._reducers.values():
            reducer.unreplicated = None
