"""What `fully_shard` learns from a hook on every optimizer's step."""

import functools
import weakref
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from hyper_parallel.core.fully_shard.hsdp_param import IS_NOT_THE_SHARD, SHARDED_AS


class OptimizerWatch:
    def __init__(self) -> None:
        # Fused optimizers change parameters without counting the write, so count their steps.
        self.steps = 0
        self._checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        register_optimizer_step_post_hook(self._after_step)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.steps += 1
        if optimizer not in self._checked:
            _check_holds_shards(optimizer)
            self._checked.add(optimizer)


def _check_holds_shards(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for param in group["params"]:
            if hasattr(param, IS_NOT_THE_SHARD) and param.requires_grad and param.grad is None:
                raise RuntimeError(
                    f"this optimizer would never train '{getattr(param, SHARDED_AS)}': it holds a "
                    "copy and not the shard. Make it after fully_shard, and either before the "
                    "first forward or after reshard()"
                )


optimizer_watch = functools.cache(OptimizerWatch)
