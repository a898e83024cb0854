"""Whole pytest runs, from start to exit, against torch's own ways of testing on 4 ranks."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import Row

ROOT = Path(__file__).parent.parent


def seconds(test, count, *options, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, "--rootdir", ROOT]
    command += ["-p", "no:cacheprovider", *options, f"benchmarks/suites/{test}"]
    environment |= {"BENCH_TESTS": str(count), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    start = time.perf_counter()
    run = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True)
    if run.returncode:
        raise RuntimeError(run.stdout.decode()[-3000:])
    return time.perf_counter() - start


def rows():
    seconds("ours.py::Mixed", 3)  # Fills the disk cache.
    ours = seconds("ours.py::Mixed", 300)
    peer, name = min(
        (seconds("peers.py::Threaded", 300), "MultiThreadedTestCase"),
        (seconds("peers.py::Continuous", 300), "MultiProcContinuousTest"),
    )
    yield Row("300 mixed tests", ours, peer, "s", name, 4)
    unchecked = seconds("ours.py::Mixed", 300, "-p", "benchmarks.suites.unchecked")
    yield Row("300 mixed tests, default checks", ours, unchecked, "s", "ours, checks out", 1 / 1.2)
    sanitized = seconds("ours.py::Mixed", 300, "--ranks-sanitize")
    yield Row("300 mixed tests, sanitize", sanitized, ours, "s", "ours, default", 1 / 3)

    three = seconds("peers.py::Spawned", 3)
    peer = (three - seconds("peers.py::Spawned", 1)) / 2
    ours = (seconds("ours.py::Isolated", 61) - seconds("ours.py::Isolated", 1)) / 60
    yield Row("one more isolated test", 1000 * ours, 1000 * peer, "ms", "MultiProcessTestCase", 40)

    ours = seconds("ours.py::Isolated", 1, BENCH_RANKS="256")
    yield Row("one test on 256 ranks", ours, three, "s", "3 MultiProcessTestCase tests", 1)
    with tempfile.NamedTemporaryFile() as output:
        seconds("ours.py::test_memory", 1, BENCH_RANKS="256", BENCH_OUTPUT=output.name)
        yield Row("memory of 256 ranks", int(output.read()) / 2**30, 8, "GiB", "the limit", 1)
