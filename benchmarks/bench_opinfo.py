"""Breadth against torch's DTensor, on torch's OpInfo database. It takes several minutes.

`python -m benchmarks.bench_opinfo PART PARTS` runs one part, and lists what went wrong.
"""

import collections
import contextlib
import signal
import sys

import torch.distributed.tensor as peer

from benchmarks import opinfo
from benchmarks.measure import Row
from hyper_parallel.core import dtensor
from hyper_parallel.testing import CommMode, RankFailure, run_ranks

RANKS, SAMPLES_PER_OP = 2, 2


@contextlib.contextmanager
def time_limit(seconds):
    """torch's DTensor searches for minutes on a few samples; those count as raised."""

    def stop(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def sweep(world, ops, library, gradients):
    mesh, verdicts = world.mesh(x=-1), {}
    for name, op, arguments, dim in opinfo.samples(ops, SAMPLES_PER_OP, gradients):
        comm = CommMode()
        with time_limit(3) if library is peer else contextlib.nullcontext():
            verdict, why = opinfo.judge(op, arguments, dim, mesh, library, comm)
        if verdict:
            verdicts[name] = verdict, why, verdict == "right" and not comm.records
    return verdicts


def verdicts_of(library, ops, gradients=False):
    """A sample's worst verdict on any rank. An operator that strands its ranks is left out."""
    try:
        by_rank = run_ranks(lambda world: sweep(world, ops, library, gradients), RANKS)
    except RankFailure:
        if library is dtensor:
            raise
        halves = [ops[: len(ops) // 2], ops[len(ops) // 2 :]] if len(ops) > 1 else []
        return {
            name: found for half in halves for name, found in verdicts_of(library, half).items()
        }
    order = ["right", "raised", "wrong"].index
    return {
        name: max((verdicts[name] for verdicts in by_rank), key=lambda found: order(found[0]))
        for name in by_rank[0]
    }


def tally(ops, report=lambda *_: None):
    counts = collections.Counter()
    ours, gradients = verdicts_of(dtensor, ops), verdicts_of(dtensor, ops, gradients=True)
    theirs = {}
    for start in range(0, len(ops), 16):
        theirs |= verdicts_of(peer, ops[start : start + 16])
    for name, (verdict, why, silent) in ours.items():
        their_verdict, _, their_silent = theirs.get(name, ("raised", "", False))
        counts.update(["samples", f"ours {verdict}", f"torch {their_verdict}"])
        counts.update({"torch silent": their_silent, "both silent": their_silent and silent})
        report(name, verdict, why)
    for name, (verdict, why, _) in gradients.items():
        counts.update(["gradient samples", f"gradients {verdict}"])
        report(f"gradient of {name}", verdict, why)
    return counts


def rows():
    counts = tally(opinfo.OPS)
    total, silent, name = counts["samples"], counts["torch silent"], "torch DTensor"
    for verdict in ("raised", "wrong"):
        ours, theirs = counts[f"ours {verdict}"], counts[f"torch {verdict}"]
        yield Row(f"Of {total} OpInfo samples, {verdict}", ours, theirs, "samples", name)
    for label, missed, base, share in [
        ("not right", total - counts["ours right"], total, 0.02),
        (
            "gradients not right",
            counts["gradient samples"] - counts["gradients right"],
            counts["gradient samples"],
            0.02,
        ),
        ("communicating where torch does not", silent - counts["both silent"], silent, 0.05),
    ]:
        yield Row(
            f"Of {base} OpInfo samples, {label}", missed, base * share, "samples", "allowed", 1
        )


if __name__ == "__main__":
    part, parts = map(int, sys.argv[1:] or (0, 1))

    def print_failure(name, verdict, why):
        if verdict != "right":
            print(verdict, name, why.partition("\n")[0][:100])

    print(dict(tally(opinfo.OPS[part::parts], print_failure)))
