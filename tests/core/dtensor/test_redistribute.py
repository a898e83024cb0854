import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

from hyper_parallel.core.dtensor import (
    DeviceMesh,
    DTensor,
    InnerShard,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
)
from hyper_parallel.testing import CommMode
from tests.core.dtensor.helpers import assert_like_plain, assert_whole, place, terms, values

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)


@pytest.mark.ranks(1, 3, 4)
def test_every_pair_on_one_axis(world):
    mesh = world.mesh(x=-1)
    for shape, old, new in itertools.product([(6, 5), (0, 3)], *[[R, P, S0, S1]] * 2):
        moved = assert_like_plain(
            lambda x, new=new: x.redistribute(mesh, [new]) if isinstance(x, DTensor) else x * 1,
            mesh,
            (values(world, *shape), old),
        )
        assert moved.placements == (new,)


@pytest.mark.ranks(8)
def test_random_pairs_on_three_axes(world):
    mesh = world.mesh(a=2, b=2, c=2)
    placements = st.tuples(*[st.sampled_from([R, P, S0, S1, InnerShard(0)])] * 3)

    @given(st.integers(1, 9), st.integers(1, 5), placements, placements)
    def check(rows, columns, old, new):
        whole = values(world, rows, columns)
        source = distribute_tensor(whole if world.rank == 0 else whole * 0, mesh, old)
        moved = source.redistribute(mesh, new)
        assert_whole(moved, whole)
        if P not in new:
            assert torch.equal(moved.to_local(), place(whole, mesh, *new).to_local())

    check()


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("old", "new", "forward", "backward"),
    [
        ([S0], [R], {"all_gather": 1}, {}),
        ([R], [S0], {}, {"all_gather": 1}),
        ([S0], [S1], {"all_to_all": 1}, {"all_to_all": 1}),
        ([P], [R], {"all_reduce": 1}, {}),
        ([P], [S1], {"reduce_scatter": 1}, {"all_gather": 1}),
        ([S0], [S0], {}, {}),
        ([InnerShard(0), S0], [R, S0], {"all_gather": 1}, {}),
        ([S0, S0], [S0, R], {"all_gather": 1}, {}),
        ([S0, P], [R, S1], {"all_gather": 1, "reduce_scatter": 1}, {"all_gather": 1}),
        (
            [S0, S1],
            [S1, S0],
            {"all_gather": 1, "all_to_all": 1},
            {"all_gather": 1, "all_to_all": 1},
        ),
    ],
    ids=str,
)
def test_collective_counts(world, old, new, forward, backward):
    mesh = world.mesh(x=4) if len(old) == 1 else world.mesh(x=2, y=2)
    x = place(values(world, 10, 6).requires_grad_(), mesh, *old)
    with CommMode() as comm:
        local = x.redistribute(mesh, new).to_local()
    comm.assert_counts(**forward)
    with comm:
        local.sum().backward()
    comm.assert_counts(**backward)


@pytest.mark.ranks(4)
def test_a_mesh_in_another_order_than_its_groups(world):
    order = [2, 0, 3, 1]
    mesh, whole = DeviceMesh(world.device.type, order), values(world, 7, 4)
    x = distribute_tensor(whole if world.rank == 2 else whole * 0, mesh, [S0])
    assert torch.equal(x.to_local(), whole.chunk(4)[order.index(world.rank)])
    assert_whole(x.redistribute(mesh, [S1]), whole)
    assert_whole(x.redistribute(mesh, [P]).redistribute(mesh, [S0]), whole)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int16, torch.bfloat16, torch.complex64], ids=str
)
def test_dtypes_that_backends_lack(world, dtype):
    mesh, whole = world.mesh(x=3), (values(world, 4, 5) * 3).round().relu().to(dtype)
    x = distribute_tensor(whole, mesh, [S0])
    for placement in (S1, P, S0, R):
        x = x.redistribute(mesh, [placement])
        assert_whole(x, whole)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["sum", "avg", "max", "min", "product"])
def test_partial_from_local_has_the_gradient_of_its_reduction(world, kind):
    stack = values(world, 3, 5).index_fill(1, torch.tensor(0, device=world.device), 0)
    stack[1, 1] = 0
    stack.requires_grad_()
    reduce = {"avg": "mean", "max": "amax", "min": "amin", "product": "prod"}.get(kind, kind)
    expected = getattr(stack, reduce)(0)
    local = stack[world.rank].detach().requires_grad_()
    actual = DTensor.from_local(local, world.mesh(x=3), [Partial(kind)]).full_tensor()
    torch.testing.assert_close(actual, expected)
    for result in (actual, expected):
        result.backward(values(world, 5))
    torch.testing.assert_close(local.grad, stack.grad[world.rank])


@pytest.mark.ranks(4)
def test_from_local_with_uneven_shards(world):
    mesh, whole = world.mesh(x=4), values(world, 6, 2)
    local = whole[2 * world.rank : 2 * world.rank + 2]
    assert_whole(DTensor.from_local(local, mesh, [S0]), whole)
    assert DTensor.from_local(local.to("meta"), mesh, [S0]).shape == (6, 2)
    with CommMode() as comm:
        assert DTensor.from_local(local, mesh, [S0], shape=(6, 2), stride=(2, 1)).shape == (6, 2)
        assert DTensor.from_local(whole, mesh, [S1], run_check=False).shape == (6, 8)
    comm.assert_counts()
    with pytest.raises(ValueError, match=r"not the torch\.chunk pieces"):
        DTensor.from_local(whole[: world.rank + 1], mesh, [S0])
    with pytest.raises(ValueError, match="this rank's shard"):
        DTensor.from_local(whole, mesh, [S0], shape=(6, 2))
    square, whole = world.mesh(a=2, b=2), values(world, 5, 3)
    for placements in ([S0, S1], [InnerShard(0), S0], [R, S1]):
        local = place(whole, square, *placements).to_local()
        assert_whole(DTensor.from_local(local, square, placements), whole)


@pytest.mark.ranks(2)
def test_run_check_takes_the_first_replica(world):
    local = values(world, 3) + world.rank
    assert_whole(DTensor.from_local(local, world.mesh(x=2), run_check=True), values(world, 3))


@pytest.mark.ranks(2)
def test_gradient_placements_and_dtypes(world):
    mesh, whole = world.mesh(x=2), values(world, 4)
    x = place(whole.clone().requires_grad_(), mesh, S0)
    (x.full_tensor(grad_placements=[P]) * (world.rank + 1)).sum().backward()
    assert_whole(x.grad, torch.full_like(whole, 3))
    x = place(whole.clone().requires_grad_(), mesh, R)
    with CommMode() as comm:
        half = x.redistribute(
            mesh, [S0], forward_dtype=torch.bfloat16, backward_dtype=torch.float16
        )
        half.to_local().sum().backward()
    assert half.dtype is torch.bfloat16 and x.grad.dtype is torch.float32
    assert [record.dtype for record in comm.records] == [torch.float16]


@pytest.mark.ranks(2)
def test_second_derivative_through_a_redistribution(world):
    mesh, whole = world.mesh(x=2), values(world, 3, 3)
    x = place(whole.clone().requires_grad_(), mesh, S0)
    [slope] = torch.autograd.grad((x.redistribute(mesh, [S1]) ** 3).sum(), x, create_graph=True)
    slope.sum().backward()
    assert_whole(x.grad, 6 * whole)


@pytest.mark.ranks(4)
def test_sub_meshes_hold_their_own_tensors(world):
    mesh = world.mesh(dp=2, tp=2)
    whole = values(world, 5, 3) + mesh.get_local_rank("dp")
    x = distribute_tensor(whole, mesh["tp"], [S0])
    assert_whole(x @ distribute_tensor(whole, mesh["tp"], [S1]).t(), whole @ whole.t())
    partial, total = terms(world, world.mesh(x=4), 3)
    assert partial.tolist() == pytest.approx(total.tolist())


@pytest.mark.ranks(2)
def test_a_partial_travels_as_the_dtype_asked_for(world):
    mesh, whole = world.mesh(x=2), values(world, 4, 4)
    partial, total = terms(world, mesh, 4)
    with CommMode() as comm:
        half = partial.redistribute(mesh, [S0], forward_dtype=torch.bfloat16)
    assert [(r.kind, r.dtype) for r in comm.records] == [("reduce_scatter", torch.bfloat16)]
    assert_whole(half, total.bfloat16())
    x = place(whole.clone().requires_grad_(), mesh, R)
    with comm:
        same = x.redistribute(mesh, [R], backward_dtype=torch.bfloat16)
        (place(whole, mesh, S0) @ same).sum().backward()
    assert [(r.kind, r.dtype) for r in comm.records] == [("all_reduce", torch.bfloat16)]
    assert x.grad.placements == (R,)
    assert_whole(x.grad, whole.sum(0)[:, None].expand(4, 4))


@pytest.mark.ranks(2)
def test_forward_mode_derivative(world):
    whole, tangents = values(world, 3, 4), []
    for x in (place(whole, world.mesh(x=2), S0), whole):
        with forward_ad.dual_level():
            y = forward_ad.make_dual(x, x.cos()).sin()
            y = y.full_tensor() if isinstance(y, DTensor) else y
            tangents.append(forward_ad.unpack_dual(y).tangent)
    torch.testing.assert_close(*tangents)


@pytest.mark.ranks(2)
def test_a_tensor_gives_back_the_mesh_it_was_made_with(world):
    for mesh in (world.mesh(x=2), world.mesh(x=2)):
        assert (place(values(world, 3), mesh, S0) * 2).device_mesh is mesh
