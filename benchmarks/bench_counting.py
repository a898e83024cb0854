"""What counting adds to a tensor-parallel training step.

Each timed step enters and leaves its mode. Torch's own fake group moves no data, so there the
step is as short as it can be, and the share of counting as large.
"""

import contextlib
import functools
import itertools
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel as torch_parallel
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.measure import Row, median_seconds
from hyper_parallel.core import tensor_parallel
from hyper_parallel.testing import CommMode, run_ranks

LIBRARIES = {"torch's": torch_parallel, "our": tensor_parallel}
SIZES = {"small": (4, 32, 8), "large": (12, 128, 64)}  # Blocks, width, tokens.


def training_step(parallel, blocks, width, tokens):
    model = nn.Sequential(
        *(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(blocks)
        )
    )
    plan = {"*.0": parallel.ColwiseParallel(), "*.2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(tokens, width)

    def step(mode):
        with mode:
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return model, step


def time_step(library, size, with_peer=False):
    """Milliseconds: uncounted, under CommMode(), under CommMode(model), under CommDebugMode()."""
    model, step = training_step(LIBRARIES[library], *SIZES[size])
    modes = contextlib.nullcontext(), CommMode(), CommMode(model)
    seconds = median_seconds(*(functools.partial(step, mode) for mode in modes), rounds=41)
    if with_peer:
        seconds += median_seconds(lambda: step(CommDebugMode()))
    return [1e3 * time for time in seconds]


def step_rows(label, times):
    plain, counted, with_modules, *peer = times
    yield Row(f"{label}, CommMode()", counted, plain, "ms", "uncounted", 1 / 1.1)
    yield Row(f"{label}, CommMode(model)", with_modules, plain, "ms", "uncounted", 1 / 1.1)
    if peer:
        yield Row(f"{label}, CommMode(model)", with_modules, peer[0], "ms", "CommDebugMode", 2)


def rows():
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Full backward hook")  # From CommDebugMode.
    for library in LIBRARIES:
        times = run_ranks(lambda _, library=library: time_step(library, "small"), 2)[0]
        yield from step_rows(f"{library} TP, small, 2 ranks", times)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    for library, size in itertools.product(LIBRARIES, SIZES):
        times = time_step(library, size, with_peer=library == "torch's")
        yield from step_rows(f"{library} TP, {size}, no data moved", times)
    dist.destroy_process_group()
