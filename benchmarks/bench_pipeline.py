"""A pipeline step against `torch.distributed.pipelining`: time, peak memory and bubble."""

import gc
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

from benchmarks.measure import Row, median_seconds
from hyper_parallel.core import pipeline
from hyper_parallel.core._torch import post_together
from hyper_parallel.core.pipeline.actions import Action, Kind
from hyper_parallel.testing import run_ranks

RANKS, MICROBATCHES = 2, 8
STAGES_PER_RANK = {
    "GPipe": 1,
    "1F1B": 1,
    "LoopedBFS": 2,
    "Interleaved1F1B": 2,
    "InterleavedZeroBubble": 2,
    "ZBVZeroBubble": 2,
    "DualPipeV": 2,
}
SMALL = {"width": 32, "rows": 4}
LARGE = {"width": 512, "rows": 128}


def make_layers(width):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))


def make_step(library, name, world, width, rows):
    """One training step of a model with two linear layers in each stage."""
    count = world.size * STAGES_PER_RANK[name]
    own = getattr(pipeline, f"Schedule{name}").stage_indices(world.rank, world.size, count)
    stages = [
        library.PipelineStage(make_layers(width), index, count, world.device) for index in own
    ]
    schedule = getattr(library, f"Schedule{name}")(
        stages if len(stages) > 1 else stages[0], MICROBATCHES, nn.functional.mse_loss
    )
    x, target = torch.randn(2, rows * MICROBATCHES, width)
    args = [x] if stages[0].is_first else []

    def step():
        schedule.step(*args, target=target if stages[-1].is_last else None)
        for stage in stages:
            stage.submod.zero_grad()

    return step


def make_bare_1f1b(world, width, rows):
    """The floor: the same layers and payloads on two ranks, with no library and no checks."""
    layers, (x, target) = make_layers(width), torch.randn(2, MICROBATCHES, rows, width)
    group, peer = dist.group.WORLD, 1 - world.rank

    def exchange(outgoing, receives=True):
        incoming = torch.empty(rows, width)
        calls = [] if outgoing is None else [(group.send, outgoing, peer)]
        calls += [(group.recv, incoming, peer)] * receives
        for pending in post_together(group, world.device, calls):
            if pending:
                pending.pop().wait()
        return incoming

    def first_rank():
        waiting = layers(x[0])
        exchange(waiting.detach(), receives=False)
        for microbatch in x[1:]:
            output = layers(microbatch)
            waiting.backward(exchange(output.detach()))
            waiting = output
        waiting.backward(exchange(None))
        layers.zero_grad()

    def last_rank():
        gradient = None
        for microbatch in target:
            received = exchange(gradient).requires_grad_()
            nn.functional.mse_loss(layers(received), microbatch).backward()
            gradient = received.grad
        exchange(gradient, receives=False)
        layers.zero_grad()

    return last_rank if world.rank else first_rank


def make_bare_loop(stages, width, rows):
    """The floor on one rank: each microbatch through all the layers, and one backward."""
    layers = nn.Sequential(*(make_layers(width) for _ in range(stages)))
    batch = torch.randn(MICROBATCHES, 2, rows, width)
    pairs = [pair.unbind() for pair in batch]

    def step():
        for x, target in pairs:
            nn.functional.mse_loss(layers(x), target).backward()
        layers.zero_grad()

    return step


def time_floor(world):
    """The bare loop, its layers alone as if messages were free, and torch's step."""
    alone = make_bare_loop(1, **SMALL)
    steps = make_bare_1f1b(world, **SMALL), alone, make_step(pipelining, "1F1B", world, **SMALL)
    return median_seconds(*steps, rounds=15, calls=3)


def time_one_rank(world, names):
    """Ours, torch's and the bare loop, with no data to move."""
    results = {}
    for name in names:
        steps = [make_step(library, name, world, **SMALL) for library in (pipeline, pipelining)]
        steps.append(make_bare_loop(STAGES_PER_RANK[name], **SMALL))
        results[name] = median_seconds(*steps, rounds=21, calls=3)
    return results


def time_steps(world, names, size, calls):
    results = {}
    for name in names:
        steps = [make_step(library, name, world, **size) for library in (pipeline, pipelining)]
        dist.barrier()
        results[name] = median_seconds(*steps, rounds=11, calls=calls)
    return results


def peak_bytes(world):
    """Over the first two steps, since torch keeps its receive buffers from one to the next."""
    results = {name: [] for name in STAGES_PER_RANK}
    for name, peaks in results.items():
        for library in (pipeline, pipelining):
            step = make_step(library, name, world, width=128, rows=128)
            gc.collect(0)
            with world.memory() as memory:
                step()
                step()
            peaks.append(memory.peak_bytes)
    return results


def torch_plan(name, ranks, microbatches):
    chunks = STAGES_PER_RANK[name]
    stage = SimpleNamespace(
        group_size=ranks, group_rank=0, num_stages=ranks * chunks, stage_index=0, submod=None
    )
    order = getattr(pipelining, f"Schedule{name}")([stage] * chunks, microbatches).pipeline_order
    return [
        [
            Action(Kind(part.computation_type.value), part.stage_index, part.microbatch_index)
            for action in order[rank]
            if action
            for part in action.sub_actions or [action]
        ]
        for rank in range(ranks)
    ]


def rows():
    names = list(STAGES_PER_RANK)
    some = ["1F1B", "Interleaved1F1B", "ZBVZeroBubble"]
    for label, backend, ranks, chosen, size, calls, target in [
        ("small layers", "fake", RANKS, names, SMALL, 3, 2),
        ("small layers, gloo", "gloo", RANKS, some, SMALL, 3, 2),
        ("large layers", "fake", RANKS, some, LARGE, 1, 1),
    ]:
        times = run_ranks(time_steps, ranks, chosen, size, calls, backend=backend)[0]
        for name, (ours, peer) in times.items():
            yield Row(f"{name} step, {label}", ours * 1e3, peer * 1e3, "ms", "torch", target)
    bare, alone, peer = (seconds * 1e3 for seconds in run_ranks(time_floor, RANKS)[-1])
    yield Row("floor: 1F1B as a bare loop, small layers", bare, peer, "ms", "torch")
    yield Row("floor: the same with no messages", alone, peer, "ms", "torch")
    for name, seconds in run_ranks(time_one_rank, 1, some)[0].items():
        ours, peer, bare = (each * 1e3 for each in seconds)
        yield Row(f"{name} step, small layers, one rank", ours, peer, "ms", "torch", 2)
        yield Row(f"floor: {name} as a bare loop, one rank", bare, peer, "ms", "torch")

    peaks = run_ranks(peak_bytes, RANKS)
    for name in names:
        ours, peer = min((rank[name] for rank in peaks), key=lambda pair: pair[1] / pair[0])
        yield Row(f"{name} peak memory, worst rank", ours / 2**20, peer / 2**20, "MiB", "torch", 1)

    # torch runs from a list of actions only the schedules with several stages on a rank.
    for name in names[2:]:
        plans = getattr(pipeline, f"Schedule{name}").planner(8, 16, 32), torch_plan(name, 8, 32)
        ours, peer = (pipeline.simulate(plan).bubble for plan in plans)
        yield Row(f"{name} bubble, 8 ranks", ours, peer, "forwards", "torch", 1)
