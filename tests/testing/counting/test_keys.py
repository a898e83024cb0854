"""The same keys and counts as torch's CommDebugMode."""

import unittest

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from hyper_parallel.testing import CommAssertions, CommMode, checksAssert

pytestmark = [pytest.mark.usefixtures("lone_rank"), pytest.mark.filterwarnings("ignore:.*deprec")]
c10d, plain, native = torch.ops.c10d, torch.ops.c10d_functional, torch.ops._c10d_functional


def one(size=2):
    return torch.ones(size)


def four():
    return [one() for _ in range(4)]


def coalesced(collective, output_size, input_size):
    with dist._coalescing_manager():
        for _ in range(2):
            collective(one(output_size), one(input_size))


C10D_FORMS = [
    (lambda: dist.all_reduce(one()), c10d.allreduce_, "all_reduce", 8),
    (lambda: dist.all_gather(four(), one()), c10d.allgather_, "all_gather", 8),
    (lambda: dist.all_gather_into_tensor(one(8), one()), c10d._allgather_base_, "all_gather", 8),
    (lambda: dist.reduce_scatter(one(), four()), c10d.reduce_scatter_, "reduce_scatter", 32),
    (
        lambda: dist.reduce_scatter_tensor(one(), one(8)),
        c10d._reduce_scatter_base_,
        "reduce_scatter",
        32,
    ),
    (lambda: dist.broadcast(one(), 1), c10d.broadcast_, "broadcast", 8),
    (lambda: dist.gather(one(), four(), 0), c10d.gather_, "gather", 8),
    (lambda: dist.reduce(one(), 1), c10d.reduce_, "reduce", 8),
    (lambda: dist.scatter(one(), four(), 0), c10d.scatter_, "scatter", 32),
    (lambda: dist.all_to_all(four(), four()), c10d.alltoall_, "all_to_all", 32),
    (lambda: dist.all_to_all_single(one(8), one(8)), c10d.alltoall_base_, "all_to_all", 32),
    (lambda: dist.all_reduce_coalesced(four()), c10d.allreduce_coalesced_, "all_reduce", 32),
    (
        lambda: dist.all_gather_coalesced([four() for _ in range(4)], four()),
        c10d.allgather_coalesced_,
        "all_gather",
        32,
    ),
    (
        lambda: coalesced(dist.all_gather_into_tensor, 8, 2),
        c10d.allgather_into_tensor_coalesced_,
        "all_gather",
        16,
    ),
    (
        lambda: coalesced(dist.reduce_scatter_tensor, 2, 8),
        c10d.reduce_scatter_tensor_coalesced_,
        "reduce_scatter",
        64,
    ),
]
FUNCTIONAL_FORMS = [
    (lambda: native.all_reduce(one(), "sum", "0"), plain.all_reduce, "all_reduce", 8),
    (
        lambda: native.all_reduce_coalesced(four(), "sum", "0"),
        plain.all_reduce_coalesced,
        "all_reduce",
        32,
    ),
    (
        lambda: native.all_gather_into_tensor(one(), 4, "0"),
        plain.all_gather_into_tensor,
        "all_gather",
        8,
    ),
    (
        lambda: native.all_gather_into_tensor_coalesced(four(), 4, "0"),
        plain.all_gather_into_tensor_coalesced,
        "all_gather",
        32,
    ),
    (
        lambda: native.reduce_scatter_tensor(one(8), "sum", 4, "0"),
        plain.reduce_scatter_tensor,
        "reduce_scatter",
        32,
    ),
    (
        lambda: native.reduce_scatter_tensor_coalesced([one(8), one(4)], "sum", 4, "0"),
        plain.reduce_scatter_tensor_coalesced,
        "reduce_scatter",
        48,
    ),
    (lambda: funcol.broadcast(one(), 1, dist.group.WORLD), plain.broadcast, "broadcast", 8),
    (
        lambda: funcol.all_to_all_single(one(8), None, None, dist.group.WORLD),
        plain.all_to_all_single,
        "all_to_all",
        32,
    ),
    (
        lambda: funcol.all_to_all_single_autograd(one(8), None, None, dist.group.WORLD),
        plain.all_to_all_single,
        "all_to_all",
        32,
    ),
    (
        lambda: torch.ops._dtensor.shard_dim_alltoall(torch.ones(4, 4), 0, 1, "0"),
        torch.ops._dtensor.shard_dim_alltoall,
        "all_to_all",
        64,
    ),
]
UNSEEN_BY_TORCH = [
    (lambda: native.all_reduce_(one(), "sum", "0"), plain.all_reduce, "all_reduce", 8),
    (
        lambda: native.all_reduce_coalesced_(four(), "sum", "0"),
        plain.all_reduce_coalesced,
        "all_reduce",
        32,
    ),
    (lambda: native.broadcast_(one(), 0, "0"), plain.broadcast, "broadcast", 8),
    (
        lambda: native.all_gather_into_tensor_out(one(), 4, "0", out=one(8)),
        plain.all_gather_into_tensor,
        "all_gather",
        8,
    ),
    (lambda: dist.send(one(), 1), c10d.send, "send", 8),
    (lambda: dist.recv(one(), 1), c10d.recv_, "recv", 8),
    (lambda: dist.barrier(), c10d.barrier, "barrier", 0),
]


def cases(forms):
    ids = [str(key) for _, key, _, _ in forms]
    return pytest.mark.parametrize(("call", "key", "kind", "nbytes"), forms, ids=ids)


def finish(result):
    for tensor in result if isinstance(result, list) else [result]:
        if isinstance(tensor, funcol.AsyncCollectiveTensor):
            tensor.wait()
        elif isinstance(tensor, torch.Tensor):
            funcol.wait_tensor(tensor)


@cases(C10D_FORMS + FUNCTIONAL_FORMS + UNSEEN_BY_TORCH)
def test_each_form_counts_once(call, key, kind, nbytes):
    with CommMode() as comm:
        finish(call())
    checksAssert(comm, key, 1, 1)
    checksAssert(comm, kind, 1, 1)
    comm.assert_bytes(**{kind: nbytes})
    assert comm.records[0].ranks == (0, 1, 2, 3)


@cases(C10D_FORMS + FUNCTIONAL_FORMS)
def test_each_form_counts_as_in_torch(call, key, kind, nbytes):
    with CommMode() as ours, CommDebugMode() as theirs:
        finish(call())
    assert ours.get_comm_counts() == theirs.get_comm_counts() == {key: 1}


def test_sequence_parallel_step_counts_as_in_torch():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(0)),
        "1": RowwiseParallel(output_layouts=Shard(0)),
    }
    parallelize_module(model, init_device_mesh("cpu", (4,)), plan)
    ours, theirs = CommMode(model), CommDebugMode()
    for mode in (ours, theirs):
        with mode:
            batch = torch.ones(2, 8, requires_grad=True)
            model(2 * batch).sum().backward()
    assert ours.comm_counts == theirs.comm_counts
    assert ours.get_total_counts() == theirs.get_total_counts() == 4


def test_an_unseen_key_reads_zero_and_is_not_added():
    with CommMode() as comm:
        dist.all_reduce(one())
    counts = comm.get_comm_counts()
    assert counts[plain.all_reduce] == 0
    assert len(counts) == 1
    assert repr(comm) == "CommMode(get_total_counts()=1)"


def test_tracing_counts_nothing():
    with CommMode() as comm:
        funcol.all_reduce(torch.ones(2, device="meta"), "sum", dist.group.WORLD)
        with torch._subclasses.FakeTensorMode():
            funcol.all_reduce(one(), "sum", dist.group.WORLD)
    comm.assert_counts()


class TestMixin(CommAssertions, unittest.TestCase):
    def test_checks_the_total_and_then_the_key(self):
        with CommMode() as comm:
            dist.all_reduce(one())
            finish(native.all_reduce(one(), "sum", "0"))
        self.checksAssert(comm, "all_reduce", 2, 2)
        self.checksAssert(comm, native.all_reduce.default, 1, 2)
        with self.assertRaisesRegex(AssertionError, "total: expected 3, got 2"):
            self.checksAssert(comm, c10d.allreduce_, 5, 3)
        with self.assertRaisesRegex(
            AssertionError, r"(?s)allreduce_: expected 2, got 1.*test_keys.py"
        ):
            self.checksAssert(comm, c10d.allreduce_, 2, 2)
        with self.assertRaisesRegex(
            ValueError, "'allreduce' is not a kind.*all_reduce, all_gather"
        ):
            self.checksAssert(comm, "allreduce", 0, 2)
