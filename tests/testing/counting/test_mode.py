import inspect
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from hyper_parallel.testing import CommMode

pytestmark = pytest.mark.usefixtures("lone_rank")


def here(offset):
    return f"test_mode.py:{inspect.currentframe().f_back.f_lineno + offset}"


def test_a_record_describes_its_call():
    group = dist.new_group([0, 2])
    with CommMode() as comm:
        dist.all_reduce(torch.ones(3, dtype=torch.bfloat16), group=group)
        dist.send(torch.ones(1), 2, group=group)
        dist.scatter(torch.ones(2), src=1)
    first, send, scatter = comm.records
    assert first[:6] == ("all_reduce", (0, 2), 6, torch.bfloat16, "forward", None)
    assert first.location == here(-5)
    assert (send.peer, scatter.nbytes) == (2, 0)
    header, row = str(comm).splitlines()[:2]
    assert header.split() == "kind calls bytes group dtype phase module source".split()  # noqa: SIM905
    assert row.split()[:7] == ["all_reduce", "1", "6", "[0,", "2]", "bfloat16", "forward"]


def test_modes_nest_and_start_again_from_zero():
    outer = CommMode()
    with outer:
        dist.barrier()
        with CommMode() as inner:
            funcol.all_reduce(torch.ones(1), "sum", dist.group.WORLD).wait()
        funcol.all_reduce(torch.ones(1), "sum", dist.group.WORLD).wait()
    dist.barrier()
    inner.assert_counts(all_reduce=1)
    outer.assert_counts(barrier=1, all_reduce=2)
    assert outer.get_comm_counts()[torch.ops.c10d_functional.all_reduce] == 2
    with outer:
        dist.barrier()
        with outer:
            pass
    assert str(outer) == "no calls"


def test_an_exception_leaves_no_hook():
    model = nn.Sequential(nn.Linear(2, 2))
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(RuntimeError, match="shapes"), CommMode(model) as comm:
        model(torch.ones(3))
    dist.barrier()
    assert comm.records == []
    assert [vars(module) for module in model.modules()] == before
    for name in ("c10d::allreduce_", "_c10d_functional::all_reduce"):
        assert not torch._C._dispatch_has_kernel_for_dispatch_key(name, "BackendSelect")


def test_other_threads_are_counted():
    with CommMode() as comm:
        thread = threading.Thread(target=dist.barrier)
        thread.start()
        thread.join()
    comm.assert_counts(barrier=1)


def test_a_failure_shows_expected_beside_actual_and_the_lines():
    with CommMode() as comm:
        dist.barrier()
        for _ in range(2):
            dist.all_reduce(torch.ones(2))
    with pytest.raises(AssertionError) as failure:
        comm.assert_counts(barrier=1, send=1)
    message = str(failure.value)
    assert "all_reduce: expected 0, got 2; send: expected 1, got 0" in message
    assert here(-5) in message
    assert here(-8) not in message
    with pytest.raises(AssertionError, match=r"bytes\. all_reduce: expected 8, got 16"):
        comm.assert_bytes(all_reduce=8)


def test_narrowing_by_group_and_mesh_axis():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    elsewhere = dist.new_group([1, 3])
    with CommMode() as comm:
        dist.all_reduce(torch.ones(1), group=mesh.get_group("dp"))
        dist.broadcast(torch.ones(1), 0, group=mesh.get_group("tp"))
        dist.barrier()
    comm.where(group=mesh["tp"]).assert_counts(broadcast=1)
    comm.where(group=mesh.get_group("dp")).assert_counts(all_reduce=1)
    comm.where(group=range(4)).where(phase="forward").assert_counts(barrier=1)
    comm.where(group=elsewhere).assert_counts()
    with pytest.raises(ValueError, match=r"pass one, as in mesh\['tp'\]"):
        comm.where(group=mesh)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda comm: comm.assert_counts(allgather=0),
            ValueError,
            "kinds are: all_reduce, all_gather",
        ),
        (lambda comm: comm.assert_bytes(send=-1), ValueError, "send must be a number of bytes"),
        (lambda comm: comm.where(kind="isend"), ValueError, "'isend' is not a kind"),
        (lambda comm: comm.where(phase="bwd"), ValueError, "'forward' or 'backward'"),
        (lambda comm: comm.where(module="0"), ValueError, r"CommMode\(model\)"),
        (lambda comm: comm.where(group="tp"), TypeError, r"mesh\['tp'\]"),
        (lambda comm: comm.assert_snapshot(""), ValueError, "not empty"),
        (lambda comm: CommMode("model"), TypeError, "nn.Module"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(CommMode())


def test_totals_are_the_sums_of_the_calls():
    @given(st.lists(st.tuples(st.booleans(), st.integers(0, 9))))
    def check(calls):
        with CommMode() as comm:
            for reduce, size in calls:
                dist.all_reduce(torch.ones(size)) if reduce else dist.broadcast(torch.ones(size), 1)
        reduced = [size for reduce, size in calls if reduce]
        rest = sum(size for _, size in calls) - sum(reduced)
        comm.assert_counts(all_reduce=len(reduced), broadcast=len(calls) - len(reduced))
        comm.assert_bytes(all_reduce=4 * sum(reduced), broadcast=4 * rest)

    check()
