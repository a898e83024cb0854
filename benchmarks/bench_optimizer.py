"""The swap optimizer against the optimizer it wraps, and sharded Muon against torch's."""

from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.tensor as torch_dtensor
from torch import nn

import hyper_parallel as hp
from benchmarks.measure import Row, median_seconds
from hyper_parallel.core import device
from hyper_parallel.testing import run_ranks

CPU = torch.device("cpu")
SMALL = [(32, 32)] * 1000
ADAMW = {
    "fused AdamW": partial(torch.optim.AdamW, fused=True),
    "default AdamW": torch.optim.AdamW,
}
MORE_TEMPORARIES = {
    "foreach AdamW": partial(torch.optim.AdamW, foreach=True),
    "Adam with coupled decay": partial(torch.optim.Adam, weight_decay=0.1),
}


def transformer(width, layers=6, vocabulary=8000):
    block = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [(vocabulary, width)] + (block + [(width,)] * 4) * layers


ODD = transformer(136, layers=5, vocabulary=5003)


def make_params(shapes, target=CPU):
    params = [nn.Parameter(torch.randn(shape, device=target)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def swapped(optimizer, **options):
    return hp.swap_optimizer(optimizer, hp.SwapOptimizerConfig(**options))


def swappable(optimizer):
    """After a step of a plain optimizer, the tensors that the default configuration swaps."""
    optimizer.step()
    tensors = (tensor for state in optimizer.state.values() for tensor in state.values())
    return [tensor for tensor in tensors if tensor.numel() >= hp.SwapOptimizerConfig().min_numel]


def host_and_device(tensors, target):
    """Room for all of `tensors` on each side, as one block: the cheapest way to copy them."""
    numel = sum(tensor.numel() for tensor in tensors)
    host = device.pinned_empty(numel, torch.float32, target).zero_()
    return host, torch.zeros(numel, device=target)


def step_row(name, make, shapes, **options):
    params = make_params(shapes)
    plain, swap = make(params), swapped(make(params), **options)
    host, mirror = host_and_device(swappable(plain), CPU)

    def step_and_copies():
        mirror.copy_(host)
        plain.step()
        host.copy_(mirror)

    ours, peer = median_seconds(swap.step, step_and_copies, rounds=9)
    return Row(f"step, {name}", ours * 1e3, peer * 1e3, "ms", "plain step and copies", 1 / 1.2)


def packing_row(name, make):
    params = make_params(SMALL)
    steps = [swapped(make(params), packed_swap=packed).step for packed in (True, False)]
    ours, peer = median_seconds(*steps, rounds=15)
    return Row(f"packed step, {name}, 1,000 small", ours * 1e3, peer * 1e3, "ms", "unpacked", 2)


def device_bytes(world, make, shapes):
    """The state's size, the peak over two steps, and what a first step leaves on the device."""
    params = make_params(shapes, world.device)
    swap = swapped(make(params))
    with world.memory() as steps:
        swap.step()
        swap.step()
    swap = swapped(make(params))
    with world.memory() as between:
        swap.step()
        # A probe larger than any peak so far shows the level beneath it.
        probe = torch.empty(2 * steps.peak_bytes, dtype=torch.uint8, device=world.device)
    state = [t for entry in swap.state.values() for t in entry.values()]
    resident = sum(t.nbytes for t in state if not t.is_pinned())
    total = sum(t.nbytes for t in state) - resident
    return total, steps.peak_bytes - resident, between.peak_bytes - probe.nbytes - resident


def memory_rows(name, make, shapes):
    [(total, peak, between)] = run_ranks(device_bytes, 1, make, shapes)
    share = 2 / hp.SwapOptimizerConfig().swap_times * total
    yield Row(f"peak of state, {name}", peak / 2**20, share / 2**20, "MiB", "2/16 of it", 1 / 1.1)
    whole = total / 2**20
    yield Row(f"state between steps, {name}", between / 2**20, whole, "MiB", "plain", float("inf"))


def sharded_muon_seconds(world, shapes):
    mesh, steps = world.mesh(dp=-1), []
    for library, kind in ((hp, hp.Muon), (torch_dtensor, torch.optim.Muon)):
        shard = partial(library.distribute_tensor, device_mesh=mesh, placements=[library.Shard(0)])
        params = [nn.Parameter(shard(torch.randn(shape))) for shape in shapes]
        for param in params:
            param.grad = shard(torch.randn(param.shape))
        optimizer = kind(params)
        steps.append(lambda optimizer=optimizer: (optimizer.step(), dist.barrier()))
    share = torch.optim.Muon(make_params(shapes[world.rank :: world.size]))
    return median_seconds(*steps, share.step, rounds=3)


def sharded_muon_rows(name, shapes):
    ours, peer, floor = (each * 1e3 for each in run_ranks(sharded_muon_seconds, 2, shapes)[0])
    yield Row(f"Muon on 2 ranks, {name}", ours, peer, "ms", "torch's, on DTensor", 2)
    yield Row(f"floor: plain Muon on half of {name}", floor, peer, "ms", "torch's, on DTensor")


def accelerator_rows(target, shapes):
    """Either row may meet its target: the first bounds the gain, the second is the floor."""
    params = make_params(shapes, target)
    plain, swap = (
        torch.optim.AdamW(params, fused=True),
        swapped(torch.optim.AdamW(params, fused=True)),
    )
    state = swappable(plain)
    hosts = [device.pinned_empty(t.shape, t.dtype, target).copy_(t) for t in state]
    inward, outward = host_and_device(state, target), host_and_device(state, target)
    streams = device.new_stream(target), device.new_stream(target)

    def in_step_out():
        for tensor, host in zip(state, hosts, strict=True):
            tensor.copy_(host, non_blocking=True)
        plain.step()
        for tensor, host in zip(state, hosts, strict=True):
            host.copy_(tensor, non_blocking=True)

    def both_ways_at_once():
        for stream, (source, destination) in zip(streams, (inward, outward[::-1]), strict=True):
            with device.use_stream(target, stream):
                destination.copy_(source, non_blocking=True)

    def finished(function):
        return lambda: (function(), device.synchronize(target))

    device.synchronize(target)
    times = median_seconds(*map(finished, (swap.step, in_step_out, both_ways_at_once)))
    ours, serial, floor = (seconds * 1e3 for seconds in times)
    name = f"step on {target.type} (either row suffices)"
    yield Row(name, ours, serial, "ms", "all in, step, all out", 2)
    yield Row(name, ours, floor, "ms", "two-way transfer", 1 / 1.15)


def rows():
    torch.set_num_threads(1)
    models = {"transformer": transformer(256), "one tensor": [(2048, 2048)], "1,000 small": SMALL}
    for optimizer, make in ADAMW.items():
        for name, shapes in models.items():
            yield from memory_rows(f"{optimizer}, {name}", make, shapes)
    for count in (32, 128):
        yield from memory_rows(f"Muon, {count} of 32 x 64", hp.Muon, [(32, 64)] * count)
    yield from sharded_muon_rows("24 of 32 x 64", [(32, 64)] * 24)
    yield from sharded_muon_rows("4 of 192 x 384", [(192, 384)] * 4)
    for optimizer, make in ADAMW.items():
        for name, shapes in models.items():
            yield step_row(f"{optimizer}, {name}", make, shapes)
        yield step_row(f"{optimizer}, odd transformer", make, ODD)
        yield step_row(f"{optimizer}, 16 of 256 x 256", make, [(256, 256)] * 16)
        for parts in (16, 2):
            name = f"{optimizer}, tiny transformer in {parts}"
            yield step_row(name, make, transformer(64, 2, 1000), swap_times=parts)
        yield packing_row(optimizer, make)
    for name, make in MORE_TEMPORARIES.items():
        yield step_row(f"{name}, odd transformer", make, ODD)
    yield step_row("Muon, 32 of 32 x 64", hp.Muon, [(32, 64)] * 32)
    if target := torch.accelerator.current_accelerator(check_available=True):
        yield from accelerator_rows(target, transformer(2048, layers=8, vocabulary=32000))
