"""Patterns that look like faults, and are legal on NCCL. None may give a finding."""

import gc
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

pytestmark = pytest.mark.usefixtures("with_and_without_sanitize")
nccl_only = pytest.mark.skipif(
    "config.getoption('ranks_backend') == 'gloo'", reason="gloo does not promise this"
)


@pytest.fixture(
    params=[
        pytest.param("default", marks=pytest.mark.ranks(3)),
        pytest.param("sanitize", marks=pytest.mark.ranks(3, sanitize=True)),
    ]
)
def with_and_without_sanitize():
    pass


@pytest.fixture
def x(world):
    """1, 2 and 3 on the three ranks."""
    return torch.full((6,), world.rank + 1.0, device=world.device)


def neighbours(world):
    return (world.rank - 1) % world.size, (world.rank + 1) % world.size


@nccl_only
def test_waiting_only_for_the_last_call(x):
    buckets = [x * scale for scale in (1, 2, 3)]
    works = [dist.all_reduce(bucket, async_op=True) for bucket in buckets]
    works[-1].wait()
    assert [bucket[0] for bucket in buckets] == [6, 12, 18]


@nccl_only
def test_a_blocking_call_covers_earlier_ones(x):
    dist.all_reduce(x, async_op=True)
    dist.barrier()
    assert x[0] == 6


@nccl_only
def test_one_buffer_through_a_chain_of_calls_on_one_group(x):
    shard, whole = x.new_empty(2), x.new_empty(6)
    dist.all_reduce(x, async_op=True)
    dist.reduce_scatter_tensor(shard, x, async_op=True)
    dist.all_gather_into_tensor(whole, shard, async_op=True).wait()
    assert whole.tolist() == [18] * 6


@nccl_only
def test_isend_never_waited_for(world, x):
    if world.rank == 0:
        for peer in (1, 2):
            dist.isend(x * peer * 10, peer)
    else:
        dist.recv(x, 0)
        assert x[0] == world.rank * 10


@nccl_only
def test_a_reply_shows_that_the_send_buffer_is_free(world, x):
    reply = torch.empty_like(x)
    if world.rank == 0:
        dist.isend(x, 1)
        dist.recv(reply, 1)
        assert x.add_(reply)[0] == 3
    elif world.rank == 1:
        dist.recv(reply, 0)
        dist.send(reply * 2, 0)


def test_a_collective_never_waited_for(x):
    dist.all_reduce(x.clone(), async_op=True)
    dist.all_reduce(x)
    assert x[0] == 6
    dist.all_reduce(x, async_op=True)


def test_polling(world, x):
    time.sleep(0.01 * world.rank)
    work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert x[0] == 6


@nccl_only
def test_polling_several_receives(world, x):
    if world.rank > 0:
        dist.send(x, 0)
        return
    inbox = x.new_empty(3, 6)
    works = {peer: dist.irecv(inbox[peer], peer) for peer in (1, 2)}
    while works:
        for peer in [peer for peer, work in works.items() if work.is_completed()]:
            assert inbox[peer, 0] == peer + 1
            del works[peer]


def test_a_future_s_callback_reads_the_result(x):
    future = dist.all_reduce(x, async_op=True).get_future()
    assert future.then(lambda done: done.value()[0] / 3).wait()[0] == 2


def test_waiting_twice_and_in_another_order_on_each_rank(world, x):
    buckets = [x * scale for scale in (1, 2, 3)]
    works = [dist.all_reduce(bucket, async_op=True) for bucket in buckets]
    for index in range(world.rank, world.rank + 6):
        works[index % 3].wait()
        assert buckets[index % 3][0] == 6 * (index % 3 + 1)


def test_a_slow_rank_is_not_a_deadlock(world, x):
    time.sleep(0.5 * (world.rank == 1))
    dist.all_reduce(x)
    assert x[0] == 6


def test_blocking_on_one_rank_and_asynchronous_on_the_others(world, x):
    if work := dist.all_reduce(x, async_op=world.rank > 0):
        work.wait()
    assert x[0] == 6


def test_reading_an_input_in_flight(world, x):
    first, second = x.new_empty(2, 18)
    works = [
        dist.all_gather_into_tensor(first, x, async_op=True),
        dist.all_gather_into_tensor(second, x, dist.new_group(), async_op=True),
    ]
    assert x.sum() == 6 * (world.rank + 1)
    for work in works:
        work.wait()
    assert first[::6].tolist() == second[::6].tolist() == [1, 2, 3]


def test_the_root_reads_what_it_is_broadcasting(world, x):
    work = dist.broadcast(x, 0, async_op=True)
    assert world.rank > 0 or x[0] == 1
    work.wait()
    assert x[0] == 1


def test_the_rest_of_a_flat_buffer_is_free(world, x):
    other = dist.new_group()
    works = [
        dist.all_reduce(x[:2], async_op=True),
        dist.all_reduce(x[2:4], group=other, async_op=True),
    ]
    x[4:].fill_(9)
    for work in works:
        work.wait()
    assert x.tolist() == [6, 6, 6, 6, 9, 9]


def test_gathering_in_place(world, x):
    share = x.chunk(3)[world.rank]
    work = dist.all_gather_into_tensor(x, share, async_op=True)
    assert share.tolist() == [world.rank + 1] * 2
    work.wait()
    assert x.tolist() == [1, 1, 2, 2, 3, 3]


def test_dropping_an_input_in_flight(x):
    whole = x.new_empty(18)
    work = dist.all_gather_into_tensor(whole, x * 2, async_op=True)
    torch.zeros_like(x)
    work.wait()
    assert whole[::6].tolist() == [2, 4, 6]


def test_a_batched_ring(world, x):
    left, right = neighbours(world)
    received = torch.empty_like(x)
    ring = [dist.P2POp(dist.isend, x, right), dist.P2POp(dist.irecv, received, left)]
    for work in dist.batch_isend_irecv(ring[:: 1 if world.rank else -1]):
        work.wait()
    assert received[0] == left + 1


def test_an_unbatched_ring_where_each_pair_has_one_message(world, x):
    left, right = neighbours(world)
    received = torch.empty_like(x)
    for work in [dist.isend(x, right), dist.irecv(received, left)]:
        work.wait()
    assert received[0] == left + 1


def test_tags_that_agree_with_the_order(world, x):
    for tag in (5, 3):
        if world.rank == 0:
            dist.send(x * tag, 1, tag=tag)
        elif world.rank == 1:
            dist.recv(x, 0, tag=tag)
            assert x[0] == tag


def test_a_message_may_change_shape(world, x):
    if world.rank == 0:
        dist.send(x.view(2, 3), 1)
    elif world.rank == 1:
        dist.recv(x, 0)
        assert x.tolist() == [1] * 6


def test_a_rank_with_nothing_more_to_do_may_leave(world, x):
    pair = dist.new_group([1, 2])
    if world.rank > 0:
        time.sleep(0.05)
        dist.all_reduce(x, group=pair)
        assert x[0] == 5


def test_a_functional_result_waits_when_it_is_used(x):
    total = funcol.all_reduce(x, "sum", dist.group.WORLD)
    x.zero_()  # The collective works on a copy.
    assert total.view(2, 3).tolist() == [[6] * 3] * 2


@nccl_only
def test_synchronising_the_device_covers_every_call(world, x):
    dist.all_reduce(x, async_op=True)
    torch.get_device_module(world.device).synchronize()
    assert x[0] == 6


def test_a_callback_chained_on_a_side_stream(world, x):
    gpu = torch.get_device_module(world.device)
    side = gpu.Stream()
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        future = dist.all_reduce(x, async_op=True).get_future()
        future = future.then(lambda done: done.value()[0].mul_(2))
    assert future.wait()[0] == 12


@nccl_only
def test_booleans_received_into_a_transposed_buffer(world):
    mask = torch.arange(6, device=world.device).view(2, 3) % 4 == 0
    if world.rank == 0:
        dist.send(mask.t(), 1)
    elif world.rank == 1:
        received = torch.zeros_like(mask).t()
        dist.irecv(received, 0).wait()
        assert received.equal(mask.t())


def test_a_collective_on_a_side_stream(world, x):
    gpu = torch.get_device_module(world.device)
    side = gpu.Stream()
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        work = dist.all_reduce(x, async_op=True)
    work.wait()
    assert x[0] == 6


@pytest.mark.ranks(2, backends=["fake"])
def test_a_call_beside_another_thread_keeps_no_tensor_of_its_callers(world):
    def reduce():
        tensor = torch.ones(4, device=world.device)
        dist.all_reduce(tensor)
        return weakref.ref(tensor)

    finished = threading.Event()
    thread = threading.Thread(target=finished.wait)
    thread.start()
    gc.disable()
    try:
        assert reduce()() is None
    finally:
        gc.enable()
        finished.set()
        thread.join()
