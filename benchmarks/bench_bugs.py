"""The bug gallery: time to our verdict, and what plain gloo and DEBUG=DETAIL make of it.

`python -m benchmarks.bench_bugs [PREFIX...]` prints the outcome of each program.
"""

import collections
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import types
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.measure import Row
from examples.bugs.gallery import BUGS
from hyper_parallel.testing import RankFailure, run_ranks
from hyper_parallel.testing.sanitize.pinning import simulated_pinning

# The numerical pairs are found by assertions of ours, which work on any backend.
PROGRAMS = [bug for bug in BUGS if bug.kind != "divergence"]
PEERS = {"gloo": "OFF", "DEBUG=DETAIL": "DETAIL"}
HUNG_AFTER_SECONDS = 1.0
EXPLANATIONS = ("Detected mismatch between collectives",)
# When ranks end differently, the earliest of these stands for the program.
OUTCOMES = ("explained", "crashed", "wrong values", "other error", "hung", "passed")


def our_verdict(bug):
    """Whether the kind and the lines are right, and the seconds from launch to the report."""
    start = time.perf_counter()
    try:
        run_ranks(bug.faulty, bug.ranks, **bug.options)
    except RankFailure as failure:
        right = failure.kind == bug.kind and not bug.missing_from(str(failure))
    else:
        right = False
    return "explained" if right else "missed", time.perf_counter() - start


def plain_rank(bug, rank, debug, folder, pipe):
    """One rank with none of our checks. Pinning is simulated, or some programs could not start."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.environ.update(TORCH_DISTRIBUTED_DEBUG=debug, GLOO_SOCKET_IFNAME="lo")
    dist.set_debug_level_from_env()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=bug.ranks)
    device = torch.device("cpu")
    world = types.SimpleNamespace(rank=rank, size=bug.ranks, device=device, tmp_path=Path(folder))
    world.mesh = lambda **axes: dist.init_device_mesh(
        "cpu", tuple(axes.values()), mesh_dim_names=tuple(axes)
    )
    pipe.send("started")
    try:
        with simulated_pinning():
            bug.faulty(world)
        pipe.send("passed")
    except AssertionError:
        pipe.send("wrong values")
    except Exception as error:
        explained = any(text in str(error) for text in EXPLANATIONS)
        pipe.send("explained" if explained else "other error")
    time.sleep(60)  # As in a longer job, a rank that is done keeps its connections open.


def plain_outcome(bug, debug):
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = {}
        try:
            for rank in range(bug.ranks):
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(
                    target=plain_rank, args=(bug, rank, debug, folder, writer)
                )
                process.start()
                writer.close()
                ranks[reader] = process
            for reader in ranks:
                reader.recv()
            deadline = time.monotonic() + HUNG_AFTER_SECONDS
            return min((read_outcome(reader, deadline) for reader in ranks), key=OUTCOMES.index)
        finally:
            for process in ranks.values():
                process.kill()
                process.join()


def read_outcome(reader, deadline):
    try:
        return reader.recv() if reader.poll(max(deadline - time.monotonic(), 0)) else "hung"
    except EOFError:
        return "crashed"


def score(bugs):
    """For each program: our outcome, our seconds, and each peer's outcome."""
    warnings.simplefilter("ignore", FutureWarning)
    run_ranks(lambda world: None, 1)  # The first launch pays for imports.
    ours = [our_verdict(bug) for bug in bugs]
    # The peers side by side, since they mostly sleep through hangs.
    with ProcessPoolExecutor(len(PEERS), multiprocessing.get_context("fork")) as pool:
        peers = [
            pool.submit(plain_outcomes, [bug.name for bug in bugs], debug)
            for debug in PEERS.values()
        ]
        columns = [peer.result() for peer in peers]
    return [(*verdict, *outcomes) for verdict, *outcomes in zip(ours, *columns, strict=True)]


def plain_outcomes(names, debug):
    return [plain_outcome(bug, debug) for bug in PROGRAMS if bug.name in names]


def rows():
    ours, seconds, *peers = zip(*score(PROGRAMS), strict=True)
    for name, outcomes in zip(PEERS, peers, strict=True):
        unexplained = [len(column) - column.count("explained") for column in (ours, outcomes)]
        yield Row(f"faults left unexplained, of {len(PROGRAMS)}", *unexplained, "programs", name)
    yield Row("time to the verdict, median", statistics.median(seconds), 1, "s", "the limit", 1)
    yield Row("time to the verdict, slowest", max(seconds), 1, "s", "the limit", 1)


def main(prefixes):
    bugs = [bug for bug in PROGRAMS if bug.name.startswith(tuple(prefixes) or "")]
    results = score(bugs)
    print(f"| Program | Harness | {' | '.join(PEERS)} |\n|---|---|---|---|")
    for bug, (ours, seconds, *peers) in zip(bugs, results, strict=True):
        print(f"| `{bug.name}` | {ours} in {seconds * 1000:.0f} ms | {' | '.join(peers)} |")
    ours, _, *peers = zip(*results, strict=True)
    for name, outcomes in zip(("Harness", *PEERS), (ours, *peers), strict=True):
        print(name, dict(collections.Counter(outcomes)), file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
