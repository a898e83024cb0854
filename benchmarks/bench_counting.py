"""What counting adds to a tensor-parallel training step.

The group is torch's own fake one, which moves no data: the step is as short as it can be, and
the share of counting as large. Each timed step enters and leaves its mode.
"""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel as torch_parallel
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.measure import Row, median_seconds
from hyper_parallel.testing import CommMode


def training_step(parallel, blocks, width, tokens):
    model = nn.Sequential(
        *(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(blocks)
        )
    )
    plan = {"*.0": parallel.ColwiseParallel(), "*.2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh("cpu", (4,)), plan)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(tokens, width)

    def step(mode):
        with mode:
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return model, step


def step_rows(label, *sizes):
    model, step = training_step(*sizes)
    modes = contextlib.nullcontext(), CommMode(), CommMode(model)
    seconds = median_seconds(*(lambda mode=mode: step(mode) for mode in modes), rounds=101)
    plain, counted, with_modules = (1e3 * time for time in seconds)
    yield Row(f"{label}, CommMode()", counted, plain, "ms", "uncounted", 1 / 1.1)
    yield Row(f"{label}, CommMode(model)", with_modules, plain, "ms", "uncounted", 1 / 1.1)
    if sizes[0] is torch_parallel:
        ours, peer = median_seconds(lambda: step(modes[2]), lambda: step(CommDebugMode()))
        yield Row(f"{label}, CommMode(model)", 1e3 * ours, 1e3 * peer, "ms", "CommDebugMode", 2)


def rows():
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    yield from step_rows("8 layers of width 32", torch_parallel, 4, 32, 8)
    yield from step_rows("24 layers of width 128", torch_parallel, 12, 128, 64)
    dist.destroy_process_group()
