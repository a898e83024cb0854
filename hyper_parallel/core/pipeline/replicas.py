"""Data-parallel stages: whatever the number of microbatches, gradients are reduced once."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hyper_parallel.core.fully_shard import hold_unsharded


@contextmanager
def reducing_once(stages: Mapping[int, nn.Module], trains: bool) -> Iterator[dict[int, Any]]:
    """Yield each stage's hold on its sharded units, to release after its last action."""
    replicated = {
        module: module.require_backward_grad_sync
        for stage in stages.values()
        for module in stage.modules()
        if isinstance(module, DistributedDataParallel)
    }
    holds = {}
    with ExitStack() as cleanup:
        for index, stage in stages.items():
            holds[index] = hold_unsharded(stage)
            cleanup.callback(holds[index].abort)
        for module in replicated:
            cleanup.enter_context(module.no_sync())
        yield holds
        for hold in holds.values():
            hold.wait()
    for module, syncs in replicated.items():
        if trains and syncs:
            _average_gradients(module)


def _average_gradients(module: DistributedDataParallel) -> None:
    """DDP's reducer wants one backward straight after each forward, so do its work here.

    Gradients from earlier steps are equal on all replicas, so the average leaves them alone.
    """
    weights = [
        weight
        for name, weight in module.module.named_parameters()
        if weight.requires_grad and name not in module.parameters_to_ignore
    ]
    grads = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
    is_used = grads[0].new_tensor([weight.grad is not None for weight in weights])
    flat = torch.cat([is_used, *(grad.flatten() for grad in grads)])
    dist.all_reduce(flat, group=module.process_group)
    flat /= module.process_group.size()
    is_used, *averages = flat.split([len(weights), *(grad.numel() for grad in grads)])
    for weight, grad, average, used in zip(weights, grads, averages, is_used.tolist(), strict=True):
        if used:
            weight.grad = grad.copy_(average.view_as(grad))
