"""Traces made by hand, as the harness would record them."""

import random

from hyper_parallel.testing.findings import Evidence, Finding
from hyper_parallel.testing.report import TestTrace, TracedCall
from hyper_parallel.testing.source import Site

STEP = Site("/project/train.py", 30, "step")
LOG = Site("/project/train.py", 41, "log_loss")
NEXT = Site("/project/train.py", 57, "next_batch")


def call(kind, nbytes=0, *, size=4, **fields):
    defaults = {"ranks": tuple(range(size)), "dtype": "float32", "peer": None, "root": None}
    defaults |= {"site": STEP, "start": 100.0, "end": 100.001}
    return TracedCall(kind=kind, nbytes=nbytes, **defaults | fields)


def trace(calls, nodeid="tests/test_train.py::test_epoch", outcome="passed", **fields):
    return TestTrace(nodeid, outcome, len(calls), "fake", 0.25, calls=calls, **fields)


def deadlocked(size=4, steps=6):
    """After some training steps, rank 0 waits in an all-reduce and the others in a receive."""
    jitter = random.Random(0)
    kinds = ("all_gather", "all_gather", "reduce_scatter", "all_reduce")
    calls = [[] for _ in range(size)]
    for rank, lane in enumerate(calls):
        first = rank // 8 * 8
        for step in range(steps):
            start, end = 100 + (step + jitter.uniform(0.3, 0.8)) / 1000, 100 + (step + 1) / 1000
            group = range(size) if step % 4 == 3 else range(first, min(first + 8, size))
            lane.append(call(kinds[step % 4], 4096, ranks=tuple(group), start=start, end=end))
        stuck = {"size": size, "start": 100 + (steps + 0.5) / 1000, "end": None}
        lane.append(
            call("recv", 64, peer=0, site=NEXT, **stuck)
            if rank
            else call("all_reduce", 4, site=LOG, **stuck)
        )
    evidence = [Evidence(0, "waits in all_reduce", LOG)]
    evidence += [Evidence(rank, "wait in recv from rank 0", NEXT) for rank in range(1, size)]
    finding = Finding("deadlock", f"{size} ranks can never continue", evidence)
    return trace(calls, outcome="failed", message=str(finding), finding=finding)
