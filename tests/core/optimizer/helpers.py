"""Twin optimizers, one swapped and one plain, that are fed the same gradients."""

import re
from itertools import cycle

import torch
import torch.distributed.tensor as torch_dtensor
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

import hyper_parallel
from hyper_parallel import SwapOptimizerConfig, swap_optimizer
from hyper_parallel.core.shards import from_shard

# Odd sizes, one tensor that outweighs the others, and some below `min_numel`.
SHAPES = [(37, 11), (5,), (101, 43), (), (3, 50, 2), (0, 4), (129,)]
MATRICES = [(12, 7), (3, 2), (9, 21), (16, 16), (10, 6)]
IMPLEMENTATIONS = [{}, {"foreach": True}, {"fused": True}]


def random_like(tensor, seed):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(tensor.shape, dtype=tensor.dtype, generator=generator)
    if hasattr(tensor, "placements"):
        library = hyper_parallel if isinstance(tensor, hyper_parallel.DTensor) else torch_dtensor
        return distribute(library, values, tensor.device_mesh, tensor.placements)
    return torch.empty_like(tensor).copy_(values)


def distribute(library, whole, mesh, placements):
    return library.distribute_tensor(whole, mesh, placements, src_data_rank=None)


def make_params(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    empty = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
    return [nn.Parameter(random_like(tensor, seed)) for seed, tensor in enumerate(empty)]


def sharded_params(mesh, placements, shapes, library=hyper_parallel):
    return [
        nn.Parameter(distribute(library, param.detach(), mesh, placed))
        for param, placed in zip(make_params(shapes), cycle(placements))
    ]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def swapped(optimizer, **options):
    return swap_optimizer(
        optimizer, SwapOptimizerConfig(**{"swap_times": 5, "min_numel": 16} | options)
    )


def twins(kind=torch.optim.AdamW, shapes=SHAPES, device="cpu", config=None, **arguments):
    plain, other = (kind(make_params(shapes, device=device), **arguments) for _ in range(2))
    return plain, swapped(other, **config or {})


def set_grads(optimizer, step, skip=()):
    for index, param in enumerate(params_of(optimizer)):
        param.grad = None if index in skip else random_like(param, 1000 * (step + 1) + index)


def train(*optimizers, steps=range(3), skip=()):
    for optimizer in optimizers:
        for step in steps:
            set_grads(optimizer, step, skip)
            optimizer.step()


def whole(value):
    if not hasattr(value, "full_tensor"):
        return value
    shard = value.detach().to_local().to(value.device_mesh.device_type)
    return from_shard(value, shard).full_tensor()


def assert_identical(actual, expected):
    actual, expected = tree_map(whole, (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def assert_same(plain, other):
    assert_identical(params_of(other), params_of(plain))
    expected, actual = plain.state_dict(), other.state_dict()
    assert_identical(actual["state"], expected["state"])
    assert actual["param_groups"] == expected["param_groups"]


def trained_twins(*args, **kwargs):
    pair = twins(*args, **kwargs)
    train(*pair)
    return pair


def assert_train_alike(plain, other, **options):
    train(plain, other, **options)
    assert_same(plain, other)


class FailingUpdate(TorchFunctionMode):
    """Raises at those operations of the update whose numbers are in `turns`."""

    def __init__(self, turns):
        super().__init__()
        self.turns, self.names = turns, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if re.search("mul|lerp|sqrt|div|fused|flatten_dense|foreach_copy", func.__name__):
            self.names.append(func.__name__)
            if len(self.names) - 1 in self.turns:
                raise torch.OutOfMemoryError("no room")
        return func(*args, **kwargs or {})
