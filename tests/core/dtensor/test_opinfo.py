"""A seeded slice of the sweep in benchmarks/bench_opinfo.py."""

import random

import pytest
import torch.distributed as dist

from benchmarks import opinfo
from hyper_parallel.core import dtensor

# Sparse results, and torch functions that themselves mix in a plain tensor.
REFUSED = {"to_sparse", "masked.var", "masked.std", "nn.functional.linear_cross_entropy"}


@pytest.mark.ranks(3, backends=["fake", "gloo"])
@pytest.mark.filterwarnings("ignore::hyper_parallel.core.dtensor.ReplicatedFallbackWarning")
@pytest.mark.parametrize("gradients", [False, True])
def test_slice_of_opinfo(world, gradients):
    ops = random.Random(gradients).sample([op for op in opinfo.OPS if op.name not in REFUSED], 50)
    mesh = dtensor.init_device_mesh("cpu", (world.size,))
    # One rank draws them: some come out of a set, whose order differs between fresh interpreters.
    shared = [None]
    if world.rank == 0:
        drawn = opinfo.samples(ops, 2, gradients)
        shared = [[(name, ops.index(op), *rest) for name, op, *rest in drawn]]
    dist.broadcast_object_list(shared)
    verdicts = {
        name: opinfo.judge(ops[index], arguments, dim, mesh, dtensor)
        for name, index, arguments, dim in shared[0]
    }
    assert len(verdicts) > 100
    assert not {name: why for name, (verdict, why) in verdicts.items() if verdict and why}
