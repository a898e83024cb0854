"""A seeded slice of the sweep in benchmarks/bench_opinfo.py."""

import random

import pytest

from benchmarks import opinfo
from hyper_parallel.core import dtensor

# Sparse results, and torch functions that themselves mix in a plain tensor.
REFUSED = {"to_sparse", "masked.var", "masked.std", "nn.functional.linear_cross_entropy"}


@pytest.mark.ranks(3, backends=["fake", "gloo"])
@pytest.mark.parametrize("gradients", [False, True])
def test_slice_of_opinfo(world, gradients):
    ops = random.Random(gradients).sample([op for op in opinfo.OPS if op.name not in REFUSED], 50)
    mesh = dtensor.init_device_mesh("cpu", (world.size,))
    verdicts = {
        name: opinfo.judge(op, arguments, dim, mesh, dtensor)
        for name, op, arguments, dim in opinfo.samples(ops, 2, gradients)
    }
    assert len(verdicts) > 100
    assert not {name: why for name, (verdict, why) in verdicts.items() if verdict and why}
