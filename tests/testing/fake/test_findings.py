"""The edges of the default checks. The common cases are in `examples/bugs`."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

from hyper_parallel.testing import RankFailure, run_ranks

on_fake = pytest.mark.ranks(2, backends=["fake"])


def failure_of(program, size=2, **options):
    with pytest.raises(RankFailure) as caught:
        run_ranks(program, size, **options)
    return caught.value


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.int32, torch.int64, torch.uint8], ids=str
)
def test_a_value_read_too_early_is_traced_back_after_the_wait(dtype):
    def program(world):
        buffer = torch.ones(3, dtype=dtype)
        work = dist.all_reduce(buffer, async_op=True)
        early = {"copy": buffer.clone()}
        work.wait()
        assert early["copy"].tolist() == [2, 2, 2]

    assert failure_of(program).kind == "in-flight"


def test_a_value_that_keeps_no_poison_is_traced_through_the_source():
    def program(world):
        counts = torch.ones(3, dtype=torch.int32)
        work = dist.all_reduce(counts, async_op=True)
        right = bool((counts == 2).all())
        work.wait()
        verdict = right
        assert verdict

    failure = failure_of(program)
    assert failure.kind == "in-flight"
    assert f"test_findings.py:{program.__code__.co_firstlineno + 3} " in str(failure)


def test_a_nan_of_the_users_own_is_not_blamed_on_a_finished_call():
    def program(world):
        buffer = torch.ones(3, dtype=torch.bfloat16)
        work = dist.all_reduce(buffer, async_op=True)
        view, other = buffer.view(-1), torch.zeros_like(buffer)
        flat = buffer.view(-1)
        work.wait()
        loss = (flat - view) / other
        assert loss.isfinite().all()

    assert failure_of(program).kind == "error"


def test_an_unrelated_failure_is_not_blamed_on_a_pending_call():
    def check(buffer):
        loss = float("nan")
        assert loss == loss

    def program(world):
        buffer = torch.ones(3)
        work = dist.all_reduce(buffer, async_op=True)
        if world.rank:
            assert buffer.shape == (4,)
        check(buffer)
        work.wait()

    assert failure_of(program).kind == "error"


@pytest.mark.parametrize("sends", [False, True])
def test_one_changed_element_of_a_large_buffer_is_seen(sends):
    def program(world):
        buffer = torch.zeros(2, 300_000)[1]
        work = dist.isend(buffer, 1) if world.rank == 0 else dist.irecv(buffer, 0)
        if sends == (world.rank == 0):
            buffer.data[123_457] = 1
        work.wait()

    assert failure_of(program).kind == "in-flight"


def test_polling_for_a_rank_that_has_finished_is_a_deadlock():
    def program(world):
        if world.rank:
            work = dist.irecv(torch.ones(1), 0)
            while not work.is_completed():
                pass

    assert failure_of(program).kind == "deadlock"


@pytest.mark.parametrize("idle", [lambda: threading.Event().wait(), lambda: time.sleep(600)])
def test_an_idle_thread_does_not_hide_a_deadlock(idle):
    def program(world):
        threading.Thread(target=idle, daemon=True).start()
        dist.recv(torch.ones(1), 1 - world.rank)

    assert failure_of(program).kind == "deadlock"


@on_fake
def test_a_thread_that_will_send_is_no_deadlock(world):
    value = torch.full((1,), float(world.rank))
    if world.rank:
        dist.recv(value, 0)
        dist.barrier()
    else:
        sender = threading.Thread(target=lambda: (time.sleep(0.2), dist.send(value, 1)))
        sender.start()
        dist.barrier()
        sender.join()
    assert value == 0


@on_fake
def test_futures_of_messages_do_not_block_early(world):
    got, peer = torch.zeros(1), 1 - world.rank
    groups = [dist.new_group(), dist.new_group()]
    receiving = dist.irecv(got, peer, groups[world.rank]).get_future()
    sending = dist.isend(torch.ones(1) + world.rank, peer, groups[peer]).get_future()
    torch.futures.wait_all([receiving])
    sending.add_done_callback(lambda _: None)
    assert got == 1 + peer and receiving.done()


@on_fake
def test_a_strided_list_and_a_device_wait_are_legal(world):
    matrix = torch.zeros(3, 2, device=world.device)
    own = torch.full((3,), world.rank + 1.0, device=world.device)
    dist.all_gather(list(matrix.T), own, async_op=True)
    torch.get_device_module(world.device).synchronize()
    assert matrix.tolist() == [[1, 2]] * 3


@pytest.mark.ranks(3, backends=["fake"])
def test_reductions_go_in_rank_order(world):
    for dtype, count in ((torch.float32, 5), (torch.float32, 1_100_000), (torch.bfloat16, 5)):
        parts = torch.randn(3, count).to(dtype)
        total = parts[world.rank].clone()
        dist.all_reduce(total)
        assert torch.equal(total, parts[0] + parts[1] + parts[2])
    whole = torch.tensor([-7, 7]) * (world.rank == 0)
    dist.all_reduce(whole, dist.ReduceOp.AVG)
    assert whole.tolist() == [-2, 2]


@on_fake
def test_calls_that_no_backend_takes(world):
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        dist.all_reduce(freed)
    with pytest.raises(RuntimeError, match=r"ReduceOp\.BOR on torch\.float32"):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.BOR)
    with pytest.raises(RuntimeError, match="two dtypes"):
        dist.reduce_scatter_tensor(torch.ones(1), torch.ones(2).double())


@pytest.mark.ranks(2, expect="unportable")
@pytest.mark.parametrize(
    "call",
    [
        lambda: dist.monitored_barrier(),
        lambda: dist.all_reduce(torch.ones(2).to_sparse()),
        lambda: dist.broadcast(torch.ones(2, dtype=torch.int16), 0),
    ],
)
def test_what_nccl_lacks(call):
    call()


def test_the_finding_does_not_depend_on_which_rank_is_slow():
    def program(world, slow):
        pair = dist.new_subgroups(2)[0]
        time.sleep(0.05 * (world.rank // 2 == slow))
        dist.all_reduce(torch.ones(1 + world.rank), group=pair)

    messages = {str(failure_of(lambda world, s=slow: program(world, s), 4)) for slow in (0, 1)}
    assert len(messages) == 1


@pytest.mark.parametrize(
    ("fault", "kind", "detail"),
    [("other", "mismatch", "call 9 on [0-1]"), ("none", "deadlock", "agreed up to call 8")],
)
def test_a_fault_after_many_repeats_of_one_call(fault, kind, detail):
    def program(world):
        for step in range(5):
            for size in (1, 2):
                if (step, world.rank) == (4, 1) and fault == "none":
                    return
                value = torch.full((2 if (step, world.rank) == (4, 1) else size,), step + 0.0)
                dist.all_reduce(value)
                assert value[0] == 2 * step

    failure = failure_of(program)
    assert failure.kind == kind and detail in str(failure)


@pytest.mark.ranks(2, backends=["fake"])
def test_the_future_of_a_collective_does_not_block_early(world):
    total, message = torch.ones(2, 1) + world.rank
    if world.rank:
        dist.recv(message, 0)
    future = dist.all_reduce(total, async_op=True).get_future()
    if not world.rank:
        dist.send(message, 1)
    assert (future.wait()[0].item(), future.value()[0].item(), message.item()) == (3, 3, 1)


@pytest.mark.ranks(2, expect="in-flight")
def test_a_missing_wait_on_a_future(world):
    total = torch.ones(1)
    dist.all_reduce(total, async_op=True).get_future()
    assert total.item() == 2
