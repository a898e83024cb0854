"""A tensor's local shard, for plain tensors, this package's DTensor and torch's alike."""

from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.dtensor.dtensor import DTensor, local_of, wrap

_PLAIN = (Tensor, torch.nn.Parameter)


def is_distributed(tensor: object) -> bool:
    return type(tensor) not in _PLAIN and hasattr(tensor, "placements")


def local(tensor: Any) -> Tensor:
    """This rank's shard, sharing memory with `tensor`. Call it with gradients off."""
    if type(tensor) in _PLAIN:
        return tensor
    if type(tensor) is DTensor:
        return local_of(tensor)
    return tensor.to_local() if is_distributed(tensor) else tensor


def placed_like(param: Any, tensor: Any) -> Tensor:
    """`tensor` with `param`'s placements. A gradient may arrive with others, such as `Partial`."""
    if is_distributed(param) and tensor.placements != param.placements:
        return tensor.redistribute(param.device_mesh, param.placements)
    return tensor


def from_shard(param: Any, shard: Tensor) -> Tensor:
    """A tensor distributed as `param` is. Unlike `from_local`, it leaves `shard` on its device."""
    if type(param) is DTensor:
        return wrap(shard, param._layout)
    if not is_distributed(param):
        return shard
    model = param.detach()
    names, context = model.__tensor_flatten__()
    parts = {name: getattr(model, name) for name in names} | {names[0]: shard}
    return type(model).__tensor_unflatten__(parts, context, model.shape, model.stride())


def shard_dims(param: Any) -> list[int | None]:
    """For each mesh axis, the dim of `param` that it shards, if any."""
    dims = (getattr(placement, "dim", None) for placement in param.placements)
    return [None if dim is None else dim % param.ndim for dim in dims]
