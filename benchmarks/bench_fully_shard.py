"""A training step against torch's FSDP2: host time, real time, communication and peak memory."""

import gc
import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.measure import Row, median_seconds
from hyper_parallel.core import fully_shard as ours
from hyper_parallel.core import utils
from hyper_parallel.testing import CommMode, run_ranks

LIBRARIES = (ours, fsdp)
PEER = "FSDP2"


def linear(width):
    return nn.Linear(width, width)


def transformer(width):
    return nn.TransformerEncoderLayer(width, 2, 4 * width, dropout=0.0, batch_first=True)


def checkpointed(width):
    return checkpoint_wrapper(transformer(width))


def mostly_frozen(width):
    layer = transformer(width).requires_grad_(False)
    layer.linear1.requires_grad_(True)
    return layer


def make_step(library, mesh, layer, layers, width, bf16=False, microbatches=1, clip=False, **adam):
    """Forward, backward and stock AdamW, with each layer a unit."""
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    torch.manual_seed(0)
    model = nn.Sequential(*(layer(width) for _ in range(layers)))
    policy = library.MixedPrecisionPolicy(*[torch.bfloat16, torch.float32] * bf16)
    for module in (*model, model):
        library.fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), **adam)
    clip_grad_norm_ = nn.utils.clip_grad_norm_ if library is fsdp else utils.clip_grad_norm_
    x = torch.randn(2, 4, width)

    def step():
        for index in range(microbatches):
            if microbatches > 1:
                model.set_requires_gradient_sync(index == microbatches - 1)
            model(x).square().mean().backward()
        if clip:
            clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def host_rows():
    """One process on torch's group that moves no data, with layers too narrow to take time."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    line, grid = init_device_mesh("cpu", (8,)), init_device_mesh("cpu", (2, 4), mesh_dim_names="rs")
    for name, *model, options in [
        ("8 linear layers", line, linear, 8, {}),
        ("128 linear layers", line, linear, 128, {}),
        ("8 linear layers, HSDP", grid, linear, 8, {}),
        ("8 linear layers, bfloat16", line, linear, 8, {"bf16": True}),
        ("8 linear layers, clipped", line, linear, 8, {"clip": True}),
        ("8 linear layers, 4 microbatches", line, linear, 8, {"microbatches": 4}),
        ("2 transformer layers", line, transformer, 2, {}),
        ("32 transformer layers", line, transformer, 32, {}),
        ("8 linear layers, fused AdamW", line, linear, 8, {"fused": True}),
        ("4 transformer layers, fused AdamW", line, transformer, 4, {"fused": True}),
        ("8 linear layers, foreach AdamW", line, linear, 8, {"foreach": True}),
        ("4 transformer layers, foreach AdamW", line, transformer, 4, {"foreach": True}),
    ]:
        steps = [make_step(library, *model, width=16, **options) for library in LIBRARIES]
        seconds = median_seconds(*steps, rounds=7, calls=max(1, 16 // model[-1]))
        yield Row(f"Host time: {name}", *(1e3 * s for s in seconds), "ms", PEER, 2)
    dist.destroy_process_group()


def time_steps(world):
    seconds = {}
    for name, model, rounds in [
        ("8 linear layers of 64", (linear, 8, 64), 15),
        ("4 transformer layers of 512", (transformer, 4, 512), 5),
    ]:
        steps = [make_step(library, world.mesh(dp=-1), *model) for library in LIBRARIES]
        seconds[name] = median_seconds(*steps, rounds=rounds)
    return seconds


def measure_step(world, axes, layer=transformer, **options):
    """For each library: collectives, bytes and peak memory of a step after the first."""
    figures = []
    for library in LIBRARIES:
        step = make_step(library, world.mesh(**axes), layer, 4, 66, **options)
        step()
        gc.collect()
        with CommMode() as comm, world.memory() as memory:
            step()
        sent = sum(record.nbytes for record in comm.records)
        figures.append((len(comm.records), sent / 1024, memory.peak_bytes / 1024))
    return list(zip(*figures, strict=True))


def rows():
    torch.set_num_threads(1)
    for backend in ("fake", "gloo"):
        for name, seconds in run_ranks(time_steps, 2, backend=backend)[0].items():
            yield Row(f"Real data, {backend}: {name}", *(1e3 * s for s in seconds), "ms", PEER, 1)
    for name, axes, options in [
        ("FSDP", {"dp": 4}, {}),
        ("HSDP", {"replicate": 2, "shard": 2}, {}),
        ("bfloat16, 3 microbatches", {"dp": 4}, {"bf16": True, "microbatches": 3}),
        ("checkpointed layers", {"dp": 4}, {"layer": checkpointed}),
        ("mostly frozen layers", {"dp": 4}, {"layer": mostly_frozen}),
    ]:
        calls, sent, peak = run_ranks(partial(measure_step, **options), 4, axes)[0]
        yield Row(f"Collectives: {name}", *calls, "calls", PEER, 1)
        yield Row(f"Bytes sent: {name}", *sent, "KiB", PEER, 1)
        yield Row(f"Peak memory: {name}", *peak, "KiB", PEER, 1)
    yield from host_rows()
