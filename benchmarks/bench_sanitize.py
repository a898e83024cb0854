"""What `sanitize` costs on four ranks, against the same steps with the default checks."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.measure import Row, median_seconds
from hyper_parallel.testing import run_ranks


def all_reduce(world, width):
    x = torch.zeros(width, width)
    return lambda: dist.all_reduce(x, async_op=True).wait()


def training(parallelize):
    def make_step(world, width):
        layers = (torch.nn.Linear(width, width) for _ in range(4))
        model = parallelize(torch.nn.Sequential(*layers), world.mesh(all=-1))
        optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(32, width)

        def step():
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return make_step


def sharded(model, mesh):
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    plan = {str(i): (ColwiseParallel, RowwiseParallel)[i % 2]() for i in range(len(model))}
    return parallelize_module(model, mesh, plan)


STEPS = {
    "all_reduce": all_reduce,
    "DDP step": training(lambda model, _: torch.nn.parallel.DistributedDataParallel(model)),
    "FSDP2 step": training(sharded),
    "DTensor step": training(tensor_parallel),
    "step with no communication": training(lambda model, _: model),
}


def time_steps(world):
    return {
        f"{name}, width {width}": median_seconds(make_step(world, width), calls=5)[0] * 1000
        for name, make_step in STEPS.items()
        for width in (16, 512)
    }


def rows():
    watched, plain = (run_ranks(time_steps, 4, sanitize=on)[0] for on in (True, False))
    for name in plain:
        yield Row(name, watched[name], plain[name], "ms", "without sanitize")
