"""Collectives, DTensor and FSDP2 tests in turn, each checked against one process."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

COUNT = int(os.environ["BENCH_TESTS"])
RANKS = int(os.environ.get("BENCH_RANKS", 4))


def seeded(index, *shape):
    # Not the global generator, which the threads of MultiThreadedTestCase share.
    return torch.randn(shape, generator=torch.Generator().manual_seed(index))


def collectives(index):
    rank, everyones = dist.get_rank(), seeded(index, RANKS, 8 + index % 5)
    total = everyones[rank].clone()
    dist.all_reduce(total)
    torch.testing.assert_close(total, everyones.sum(0), rtol=1e-4, atol=1e-4)
    gathered = list(torch.empty_like(everyones))
    dist.all_gather(gathered, everyones[rank])
    assert torch.equal(torch.stack(gathered), everyones)
    dist.broadcast(total, 0)


def dtensor(index):
    mesh = init_device_mesh("cpu", (RANKS,))
    left, right = seeded(index, 2, 8 + 4 * (index % 5), 8)
    product = distribute_tensor(left, mesh, [Shard(1)]) @ distribute_tensor(
        right.T, mesh, [Shard(0)]
    )
    whole = product.relu().redistribute(mesh, [Replicate()]).to_local()
    torch.testing.assert_close(whole, (left @ right.T).relu())


def fsdp(index):
    mesh = init_device_mesh("cpu", (RANKS,))
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    for parameter in model.parameters():
        parameter.data = seeded(index, *parameter.shape) / 8
    reference, inputs = copy.deepcopy(model), seeded(index, RANKS, 2, 8)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    for each, data in ((reference, inputs), (model, inputs[dist.get_rank()])):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            each(data).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model[0].weight.full_tensor(), reference[0].weight)


def mixed(index):
    (collectives, dtensor, fsdp)[index % 3](index)


def with_tests(body):
    """Give a class `COUNT` test methods."""

    def test_of(index):
        def test(self):
            body(index)

        test.__name__ = f"test_{index:03}"
        return test

    def decorate(cls):
        for test in map(test_of, range(COUNT)):
            setattr(cls, test.__name__, test)
        return cls

    return decorate
