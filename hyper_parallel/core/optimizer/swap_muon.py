"""The swap adapter for Muon, this package's and torch's."""

import math
from typing import Any

from torch import Tensor

from hyper_parallel.core._torch import step_without_hooks
from hyper_parallel.core.optimizer.adapter import Adapter, Group, State, Work
from hyper_parallel.core.optimizer.config import MUON_KEYS
from hyper_parallel.core.optimizer.muon import check_group
from hyper_parallel.core.shards import from_shard, is_distributed, shard_dims


class MuonAdapter(Adapter):
    keys = MUON_KEYS

    def numel(self, param: Any) -> int:
        """The size of the largest shard. Updates communicate, so all ranks must partition alike."""
        shape = list(param.shape)
        for axis, dim in enumerate(shard_dims(param) if is_distributed(param) else ()):
            if dim is not None:
                shape[dim] = -(-shape[dim] // param.device_mesh.size(axis))
        return math.prod(shape)

    def check(self, group: Group) -> None:
        check_group(group)

    def new_state(self, param: Tensor, group: Group) -> State:
        return dict.fromkeys(self.keys)

    def update(self, batch: list[Work]) -> None:
        # The same optimizer, knowing only this partition.
        part = object.__new__(type(self.optimizer))
        vars(part).update(vars(self.optimizer))
        part.param_groups = [work.group | {"params": work.params} for work in batch]
        part.state = {  # type: ignore[assignment]
            param: {key: from_shard(param, work.state[key][index]) for key in self.keys}
            for work in batch
            for index, param in enumerate(work.params)
        }
        step_without_hooks(type(part))(part)
