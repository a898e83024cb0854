"""Each collective on 4 ranks: the fake backend with its checks on, against gloo on loopback.

gloo runs in plain spawned processes, with nothing of the harness in them.
"""

import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
import torch.distributed as dist

from benchmarks.measure import Row
from hyper_parallel.testing import run_ranks

RANKS = 4
# Bytes of the largest tensor in a call, and how many calls make a round.
SIZES = {"64 B": (64, 20), "256 KiB": (2**18, 6), "16 MiB": (2**24, 2)}
TARGETS = {("all_reduce", "64 B"): 20, ("all_reduce", "16 MiB"): 2.5}
ROUNDS = 5


def collectives(rank, nbytes):
    whole, other = torch.zeros(2, nbytes // 4)
    share = torch.zeros(nbytes // 4 // RANKS)
    shares = list(other.chunk(RANKS))
    at_root = shares if rank == 0 else None

    def send_and_recv():
        (dist.recv if rank % 2 else dist.send)(whole, rank ^ 1)

    def ring():
        send = dist.P2POp(dist.isend, whole, (rank + 1) % RANKS)
        for work in dist.batch_isend_irecv(
            [send, dist.P2POp(dist.irecv, other, (rank - 1) % RANKS)]
        ):
            work.wait()

    calls = {
        "all_reduce": lambda: dist.all_reduce(whole),
        "all_reduce, async": lambda: dist.all_reduce(whole, async_op=True).wait(),
        "all_gather": lambda: dist.all_gather(shares, share),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(whole, share),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(share, whole),
        "all_to_all_single": lambda: dist.all_to_all_single(other, whole),
        "broadcast": lambda: dist.broadcast(whole, 0),
        "reduce": lambda: dist.reduce(whole, 0),
        "gather": lambda: dist.gather(share, at_root, 0),
        "scatter": lambda: dist.scatter(share, at_root, 0),
        "send and recv": send_and_recv,
        "batch_isend_irecv": ring,
    }
    return calls | ({"barrier": dist.barrier} if nbytes == 64 else {})


def time_all(rank):
    seconds = {}
    for label, (nbytes, count) in SIZES.items():
        for name, call in collectives(rank, nbytes).items():
            rounds = []
            for _ in range(1 + ROUNDS):
                dist.barrier()
                start = time.perf_counter()
                for _ in range(count):
                    call()
                rounds.append((time.perf_counter() - start) / count)
            seconds[name, label] = rounds[1:]
    return seconds


def on_gloo(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    try:
        return time_all(rank)
    finally:
        dist.destroy_process_group()


def milliseconds(by_rank, case):
    """A round takes as long as its slowest rank."""
    return 1000 * statistics.median(map(max, zip(*(own[case] for own in by_rank), strict=True)))


def rows():
    ours = run_ranks(lambda world: time_all(world.rank), RANKS)
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(RANKS, get_context("spawn")) as processes,
    ):
        gloo = list(processes.map(on_gloo, range(RANKS), [f"{directory}/store"] * RANKS))
    for case in sorted(ours[0], key=lambda case: case[0]):
        times = milliseconds(ours, case), milliseconds(gloo, case)
        yield Row(", ".join(case), *times, "ms", "gloo", TARGETS.get(case, 1))
