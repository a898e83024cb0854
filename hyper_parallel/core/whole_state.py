"""Whole tensors out of DTensors and into them, for torch's `full_state_dict=True` option too.

That option knows only torch's DTensor, and would hand ours back still sharded. Importing this
module extends it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyper_parallel.core import _torch
from hyper_parallel.core.dtensor.dtensor import DTensor, local_of, wrap


def whole(tensor: Tensor) -> Tensor:
    """All of `tensor`'s values, outside autograd."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    local = local_of(tensor).to(tensor.device_mesh.device_type)  # It may be offloaded.
    return wrap(local, tensor._layout).full_tensor()


def shard_like(target: Any, value: Any) -> Any:
    """`target`'s shard of `value`, if that is the whole tensor; otherwise `value`."""
    is_plain = type(value) in (Tensor, nn.Parameter)
    if not (isinstance(target, DTensor) and is_plain and value.shape == target.shape):
        return value
    block = target._layout.cut(value.detach())
    layout = target._layout.grid.layout(target.placements, target.shape)  # Dense, as the copy is.
    return wrap(block.clone(memory_format=torch.contiguous_format), layout)


def _gather(gather: Callable[..., dict], state: dict, **options: Any) -> dict:
    def make_whole(value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        value = whole(value)
        if options.get("ranks_only") and dist.get_rank() not in options["ranks_only"]:
            return None
        return value.cpu() if options.get("cpu_offload") else value

    return gather(_torch.tree_map(make_whole, state), **options)


class _Shards(dict[str, Any]):
    """Cuts each whole tensor once the next is stored, by when its broadcast is over."""

    def __init__(self, targets: dict[str, Any]) -> None:
        super().__init__(targets)
        self._targets = targets
        self._uncut: list[str] = []

    def __setitem__(self, key: str, value: Any) -> None:
        self.cut()
        super().__setitem__(key, value)
        self._uncut.append(key)

    def cut(self) -> None:
        self.update({key: shard_like(self._targets.get(key), self[key]) for key in self._uncut})
        self._uncut.clear()


def _distribute(distribute: Callable, state: dict, local: dict, **options: Any) -> None:
    shards = _Shards(local)
    distribute(state, shards, **options)
    shards.cut()
    local.clear()
    local.update(shards)


_torch.wrap_full_state_dict_option(_gather, _distribute)
