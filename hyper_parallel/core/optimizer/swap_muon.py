"""The swap adapter for Muon, this package's and torch's."""

import math
from typing import Any

from torch import Tensor

from hyper_parallel.core._torch import step_without_hooks
from hyper_parallel.core.optimizer.config import MUON_KEYS
from hyper_parallel.core.optimizer.muon import check_group
from hyper_parallel.core.optimizer.shards import from_shard, is_distributed, shard_dims
from hyper_parallel.core.optimizer.swap_optimizer_base import Adapter, Batch, Group, State


class MuonAdapter(Adapter):
    keys = MUON_KEYS
    elementwise = False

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

    def update(self, batch: Batch) -> None:
        # The same optimizer, knowing only this partition.
        part = object.__new__(type(self.optimizer))
        vars(part).update(vars(self.optimizer))
        part.param_groups = [{**group, "params": [w[0] for w in work]} for group, work in batch]
        part.state = {  # type: ignore[assignment]
            param: {key: from_shard(param, state[key]) for key in self.keys}
            for _, work in batch
            for param, _, state in work
        }
        step_without_hooks(type(part))(part)
