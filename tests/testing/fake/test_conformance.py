"""What every backend must do. The same tests run on the fake backend and on real ones."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import ReduceOp

pytestmark = pytest.mark.ranks(1, 3, 4)

FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
DTYPES += [torch.int8, torch.uint8, torch.int32, torch.int64]
# Empty, small enough to travel in a message, and large enough for shared memory.
SHAPES = [(0,), (), (3, 5), (70_001,)]


@pytest.fixture(params=["blocking", "async"])
def call(request):
    def run(collective, *args, **kwargs):
        work = collective(*args, **kwargs, async_op=request.param == "async")
        if request.param == "async":
            assert work.wait()

    return run


def values(world, rank, shape, dtype=torch.float32, salt=0):
    """Small whole numbers that differ by rank, so that every order of summing is exact."""
    generator = torch.Generator().manual_seed(1000 * salt + rank)
    return torch.randint(1, 4, shape, generator=generator).to(world.device, dtype)


def everyones(world, shape, dtype=torch.float32, salt=0):
    return [values(world, rank, shape, dtype, salt) for rank in range(world.size)]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_all_reduce_with_every_op_and_dtype(world, call):
    dtypes = [dtype for dtype in DTYPES if (world.backend, dtype) != ("hccl", torch.float64)]
    for (op, fold), dtype in itertools.product(FOLDS.items(), dtypes):
        inputs = everyones(world, (7,), dtype)
        expected = functools.reduce(fold, inputs).clone()
        call(dist.all_reduce, inputs[world.rank], op)
        same(inputs[world.rank], expected)


def test_all_reduce_of_every_size(world, call):
    for shape, dtype in itertools.product(SHAPES, [torch.float32, torch.bfloat16]):
        own = values(world, world.rank, shape, dtype)
        call(dist.all_reduce, own)
        same(own, sum(everyones(world, shape, dtype)))


def test_average(world, call):
    for dtype in (torch.float32, torch.bfloat16):
        own = values(world, world.rank, (9,), dtype)
        call(dist.all_reduce, own, ReduceOp.AVG)
        torch.testing.assert_close(own, sum(everyones(world, (9,), dtype)) / world.size)


def test_bool_and_complex(world):
    flags = torch.arange(6, device=world.device) == world.rank
    dist.all_reduce(flags, ReduceOp.MAX)
    same(flags, torch.arange(6, device=world.device) < world.size)
    if world.backend != "hccl":
        own = values(world, world.rank, (4,)) * (1 + 2j)
        dist.all_reduce(own)
        same(own, sum(everyones(world, (4,))) * (1 + 2j))


def test_broadcast_and_reduce(world, call):
    for root, shape in itertools.product({0, world.size - 1}, SHAPES):
        own = values(world, world.rank, shape)
        call(dist.broadcast, own, root)
        same(own, values(world, root, shape))
        own = values(world, world.rank, shape)
        call(dist.reduce, own, root)
        if world.rank == root:
            same(own, sum(everyones(world, shape)))


def test_all_gather(world, call):
    for shape in SHAPES:
        expected = everyones(world, shape)
        outputs = [torch.empty_like(piece) for piece in expected]
        call(dist.all_gather, outputs, expected[world.rank].clone())
        same(outputs, expected)
        if shape:
            flat = torch.empty_like(torch.cat(expected))
            call(dist.all_gather_into_tensor, flat, expected[world.rank].clone())
            same(flat, torch.cat(expected))


def test_all_gather_in_place(world, call):
    flat = torch.zeros(world.size * 5, device=world.device)
    own = flat.chunk(world.size)[world.rank].copy_(values(world, world.rank, (5,)))
    call(dist.all_gather_into_tensor, flat, own)
    same(flat, torch.cat(everyones(world, (5,))))


def test_gather_and_scatter(world, call):
    for root, shape in itertools.product({0, world.size - 1}, SHAPES):
        expected = everyones(world, shape)
        outputs = [torch.empty_like(piece) for piece in expected] if world.rank == root else None
        call(dist.gather, expected[world.rank].clone(), outputs, root)
        if outputs:
            same(outputs, expected)
        own = torch.empty_like(expected[0])
        call(dist.scatter, own, outputs, root)
        same(own, expected[world.rank])


def test_reduce_scatter(world, call):
    for rows in (0, 2, 9001):
        inputs = everyones(world, (world.size * rows, 3))
        expected = sum(inputs).tensor_split(world.size)[world.rank]
        own = torch.empty_like(expected)
        call(dist.reduce_scatter_tensor, own, inputs[world.rank].clone())
        same(own, expected)
        own = torch.empty_like(expected)
        call(dist.reduce_scatter, own, list(inputs[world.rank].tensor_split(world.size)))
        same(own, expected)


def test_even_all_to_all(world, call):
    for rows in (2, 9001):
        inputs = everyones(world, (world.size, rows))
        expected = torch.stack([sent[world.rank] for sent in inputs])
        output = torch.empty_like(expected)
        call(dist.all_to_all_single, output, inputs[world.rank])
        same(output, expected)
        if world.backend != "gloo":  # Before torch 2.13 gloo has no list form.
            outputs = list(torch.empty_like(expected))
            call(dist.all_to_all, outputs, list(inputs[world.rank]))
            same(outputs, list(expected))


@given(data=st.data())
def test_uneven_all_to_all(world, data):
    row = st.lists(st.sampled_from([0, 1, 3, 2000]), min_size=world.size, max_size=world.size)
    counts = data.draw(st.lists(row, min_size=world.size, max_size=world.size))
    sent = [values(world, rank, (sum(own), 2)).split(own) for rank, own in enumerate(counts)]
    expected = torch.cat([pieces[world.rank] for pieces in sent])
    output = torch.empty_like(expected)
    takes = [own[world.rank] for own in counts]
    dist.all_to_all_single(output, torch.cat(sent[world.rank]), takes, counts[world.rank])
    same(output, expected)


@pytest.mark.ranks(3, backends=["fake", "nccl"])
def test_uneven_lists(world, call):
    expected = [values(world, rank, (rank * 3, 2)) for rank in range(world.size)]
    outputs = [torch.empty_like(piece) for piece in expected]
    call(dist.all_gather, outputs, expected[world.rank].clone())
    same(outputs, expected)
    own = torch.empty_like(expected[world.rank])
    call(dist.reduce_scatter, own, [piece * (world.rank + 1) for piece in expected])
    same(own, expected[world.rank] * 6)


@pytest.mark.ranks(3, backends=["fake", "nccl"])
def test_premultiplied_sum(world):
    own = values(world, world.rank, (4,))
    dist.all_reduce(own, dist._make_nccl_premul_sum(0.5))
    same(own, sum(everyones(world, (4,))) * 0.5)


def test_coalesced_forms(world):
    shapes = [(world.size * 2,), (world.size, 3)]
    inputs = [everyones(world, shape, salt=1) for shape in shapes]
    own = [each[world.rank] for each in inputs]
    reduced = [tensor.clone() for tensor in own]
    gathered = [torch.empty_like(torch.cat(each)) for each in inputs]
    scattered = [torch.empty_like(tensor.chunk(world.size)[0]) for tensor in own]
    with dist._coalescing_manager(async_ops=True) as manager:
        for tensor in reduced:
            dist.all_reduce(tensor)
    manager.wait()
    with dist._coalescing_manager():
        for output, tensor in zip(gathered, own, strict=True):
            dist.all_gather_into_tensor(output, tensor)
    with dist._coalescing_manager():
        for output, tensor in zip(scattered, own, strict=True):
            dist.reduce_scatter_tensor(output, tensor)
    same(reduced, [sum(each) for each in inputs])
    same(gathered, [torch.cat(each) for each in inputs])
    same(scattered, [sum(each).chunk(world.size)[world.rank] for each in inputs])


@pytest.mark.ranks(3, backends=["fake", "gloo"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_all_gather_coalesced(world):
    expected = [[values(world, rank, (2,)), values(world, rank, (3, 1))] for rank in range(3)]
    outputs = [[torch.empty_like(tensor) for tensor in own] for own in expected]
    dist.all_gather_coalesced(outputs, expected[world.rank])
    same(outputs, expected)


def test_futures_and_polling(world):
    expected = sum(everyones(world, (3,)))
    work = dist.all_reduce(values(world, world.rank, (3,)), async_op=True)
    same(work.get_future().then(lambda done: done.value()[0] * 2).wait(), expected * 2)
    own = values(world, world.rank, (3,))
    work = dist.all_reduce(own, async_op=True)
    while not work.is_completed():
        pass
    same(own, expected)


@pytest.mark.ranks(2, 3)
def test_send_and_recv(world):
    for shape in SHAPES[1:]:
        if world.rank:
            got = torch.empty(shape, device=world.device)
            assert dist.recv(got, world.rank - 1) == world.rank - 1
            same(got, values(world, world.rank - 1, shape))
        if world.rank + 1 < world.size:
            dist.send(values(world, world.rank, shape), world.rank + 1)


@pytest.mark.ranks(2, 3)
def test_batched_ring(world):
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    got = [torch.empty(shape, device=world.device) for shape in SHAPES[2:]]
    operations = [dist.P2POp(dist.isend, values(world, world.rank, t.shape), after) for t in got]
    operations += [dist.P2POp(dist.irecv, tensor, before) for tensor in got]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    same(got, [values(world, before, tensor.shape) for tensor in got])


def test_objects(world):
    gathered = [None] * world.size
    dist.all_gather_object(gathered, {"rank": "x" * 9000 * world.rank})
    assert gathered == [{"rank": "x" * 9000 * rank} for rank in range(world.size)]
    shared = [world.rank, "é"]
    dist.broadcast_object_list(shared, world.size - 1)
    assert shared == [world.size - 1, "é"]
    at_root = [None] * world.size if world.rank == 0 else None
    dist.gather_object(world.rank**2, at_root)
    own = [None]
    dist.scatter_object_list(own, at_root)
    assert own == [world.rank**2]
    if world.size > 1 and world.rank == 0:
        dist.send_object_list([("a", 1)], 1)
    elif world.rank == 1:
        dist.recv_object_list(own, 0)
        assert own == [("a", 1)]


def test_barrier_orders_files(world, call):
    (world.tmp_path / str(world.rank)).touch()
    call(dist.barrier)
    assert len(list(world.tmp_path.iterdir())) == world.size


@pytest.mark.ranks(4)
def test_subgroups(world, call):
    for members in ([1, 3], [0, 2, 3], [2]):
        group = dist.new_group(members)
        if world.rank in members:
            own = values(world, world.rank, (5,))
            call(dist.all_reduce, own, group=group)
            same(own, sum(values(world, rank, (5,)) for rank in members))
            own = values(world, world.rank, (5,))
            call(dist.broadcast, own, members[-1], group=group)
            same(own, values(world, members[-1], (5,)))


@pytest.mark.ranks(4, backends=["fake", "gloo", "nccl"])
def test_a_gloo_group_beside_the_default_one(world):
    group = dist.new_group(backend="gloo")
    assert dist.get_backend(group) == "gloo"
    dist.monitored_barrier(group)
    folds = {ReduceOp.BOR: 0b11111, ReduceOp.BAND: 0b10000, ReduceOp.BXOR: 0b01111}
    for op, expected in folds.items():
        bits = torch.tensor([16 | 1 << world.rank])
        dist.all_reduce(bits, op, group)
        assert bits.item() == expected
    sparse = torch.eye(4)[world.rank].mul(world.rank + 1).to_sparse()
    dist.all_reduce(sparse, group=group)
    assert sparse.to_dense().tolist() == [1, 2, 3, 4]
    if world.rank:
        late, early = (torch.tensor([10.0 * world.rank + tag]) for tag in (1, 2))
        for work in [dist.isend(late, 0, group, tag=1), dist.isend(early, 0, group, tag=2)]:
            work.wait()
        return
    got = torch.empty(1)
    for tag in (2, 2, 2, 1, 1, 1):
        source = dist.recv(got, group=group, tag=tag)
        assert got.item() == 10 * source + tag


@pytest.mark.ranks(4)
def test_mesh_and_functional_collectives(world):
    mesh = world.mesh(dp=2, tp=-1)
    row = [values(world, rank, (4, 2)) for rank in mesh["tp"].mesh.tolist()]
    column = [values(world, rank, (4, 2)) for rank in mesh["dp"].mesh.tolist()]
    own, place = values(world, world.rank, (4, 2)), mesh["tp"].get_local_rank()
    same(funcol.all_reduce(own, "sum", mesh["dp"]) + 0, sum(column))
    same(funcol.all_gather_tensor(own, 1, mesh["tp"]) + 0, torch.cat(row, 1))
    same(funcol.reduce_scatter_tensor(own, "sum", 0, mesh["tp"]) + 0, sum(row).chunk(2)[place])
    exchanged = torch.cat([tensor.chunk(2)[place] for tensor in row])
    same(funcol.all_to_all_single(own, None, None, mesh["tp"]) + 0, exchanged)
    both = funcol.all_reduce_coalesced([own, own * 2], "sum", mesh["tp"])
    same([tensor + 0 for tensor in both], [sum(row), sum(row) * 2])


@pytest.mark.ranks(2, backends=["fake"])  # Real backends check only some of these.
def test_wrong_sizes_are_refused_at_the_call(world):
    two, three = torch.ones(2, device=world.device), torch.ones(3, device=world.device)
    for wrong in (
        lambda: dist.all_gather_into_tensor(three, two),
        lambda: dist.all_gather([two], two),
        lambda: dist.all_gather([three, three], two),
        lambda: dist.all_to_all_single(three, three),
        lambda: dist.all_to_all_single(two, two, [1, 2], [1, 1]),
        lambda: dist.broadcast(two, 2),
    ):
        with pytest.raises((RuntimeError, ValueError)):
            wrong()
