"""Running an operator on DTensors."""

import torch

from .dtensor import DTensor, wrap


def _dispatch(cls, op, types, args=(), kwargs=None):
    if op is not torch.ops.aten.detach.default:
        raise NotImplementedError(f"DTensor has no rule for {op}")
    return wrap(args[0]._local_tensor.detach(), args[0]._layout)


DTensor.__torch_dispatch__ = classmethod(_dispatch)
DTensor.__torch_function__ = torch._C._disabled_torch_function_impl
