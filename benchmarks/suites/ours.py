import os
import unittest

import psutil
import pytest
import torch.distributed as dist

from benchmarks.suites import bodies


@pytest.mark.ranks(bodies.RANKS)
@bodies.with_tests(bodies.mixed)
class Mixed(unittest.TestCase):
    pass


@pytest.mark.ranks(bodies.RANKS, isolate=True)
@bodies.with_tests(bodies.collectives)
class Isolated(unittest.TestCase):
    pass


@pytest.mark.ranks(bodies.RANKS)
def test_memory(world):
    """Write down the proportional set size of pytest and all its descendants."""
    bodies.collectives(0)
    if world.rank == 0:
        controller = psutil.Process().parent().parent()
        processes = [controller, *controller.children(recursive=True)]
        with open(os.environ["BENCH_OUTPUT"], "w") as output:
            print(sum(process.memory_full_info().pss for process in processes), file=output)
    dist.barrier()
