# ruff: noqa: B023  (each lambda is called within its own iteration)
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import hyper_parallel
from hyper_parallel.core import utils
from hyper_parallel.core.utils.groups import get_or_create_group
from hyper_parallel.testing import CommMode

WHOLE_REDUCTIONS = {
    "sum": lambda x: x.sum(0),
    "avg": lambda x: x.mean(0),
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.amax(0),
    "min": lambda x: x.amin(0),
    "prod": lambda x: x.prod(0),
}


def random(world, seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(world.device)


def groups_of(world):
    """The whole world, and on four ranks a subgroup whose ranks differ from the global ones."""
    yield None
    if world.size == 4:
        yield world.mesh(a=2, b=2).get_group("a")


def check(world, group, inputs, collective, whole, second_order=True):
    """`whole` maps all ranks' inputs to all ranks' outputs; the loss is the sum of the ranks'."""
    rank = dist.get_rank(group)
    leaves = [x.clone().requires_grad_() for x in inputs]
    outputs = whole(leaves)
    weights = [random(world, 50 + r, *out.shape) for r, out in enumerate(outputs)]
    loss = sum((out.square() * weight).sum() for out, weight in zip(outputs, weights, strict=True))
    grads = torch.autograd.grad(loss, leaves, create_graph=True)

    mine = inputs[rank].clone().requires_grad_()
    output = collective(mine)
    assert_close(output, outputs[rank])
    assert_close(mine, inputs[rank], rtol=0, atol=0)
    loss = (output.square() * weights[rank]).sum()
    (grad,) = torch.autograd.grad(loss, mine, create_graph=second_order)
    assert_close(grad, grads[rank])
    if second_order:
        expected = torch.autograd.grad(sum(g.sin().sum() for g in grads), leaves)[rank]
        assert_close(torch.autograd.grad(grad.sin().sum(), mine)[0], expected, atol=1e-4, rtol=1e-4)


def test_the_seventeen_names():
    assert len(utils.__all__) == 17
    assert all(getattr(utils, name) is getattr(hyper_parallel, name) for name in utils.__all__)
    assert utils.get_device_handle("cpu") is torch.cpu
    assert utils.get_group_local_rank() == 0


@pytest.mark.ranks(1, 3, 4)
def test_reductions(world):
    for group in groups_of(world):
        size = dist.get_world_size(group)
        inputs = [random(world, r, 2 * size, 3).t() for r in range(size)]
        for r, x in enumerate(inputs):  # Ties, a single zero, and zeros on every rank.
            x[0, 0], x[1, 0], x[2, 0] = 2.0, float(r), 0.0
        for op, reduce in WHOLE_REDUCTIONS.items():
            linear = op in ("sum", "avg", "mean")
            check(
                world,
                group,
                inputs,
                lambda x: utils.differentiable_all_reduce(x, op, group),
                lambda xs: [reduce(torch.stack(xs))] * size,
                linear,
            )
            check(
                world,
                group,
                inputs,
                lambda x: utils.differentiable_reduce_scatter(x, size, -1, op, group),
                lambda xs: reduce(torch.stack(xs)).chunk(size, 1),
                linear,
            )


@pytest.mark.ranks(2)
def test_reduce_ops_and_dtypes(world):
    x = torch.tensor([1 + 2 * world.rank], device=world.device)
    for op, expected in [(dist.ReduceOp.SUM, 4), (dist.ReduceOp.MAX, 3), (dist.ReduceOp.AVG, 2)]:
        assert utils.differentiable_all_reduce(x, op, None).item() == expected
        assert utils.differentiable_all_reduce(x, dist.ReduceOp(op), None).item() == expected
    large = torch.full((), 60000, dtype=torch.float16, device=world.device)
    assert_close(utils.differentiable_all_reduce(large, "avg", None), large)


@pytest.mark.ranks(1, 3, 4)
def test_all_gather_concat(world):
    for group in groups_of(world):
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        size = len(ranks)
        inputs = [random(world, r, 3, 2).t() for r in range(size)]
        for dim, shift in [(0, 0), (-1, 0), (1, 1)]:
            order = ranks[shift:] + ranks[:shift] if shift else None
            check(
                world,
                group,
                inputs,
                lambda x: utils.differentiable_all_gather_concat(x, group, size, dim, order),
                lambda xs: [torch.cat(xs[shift:] + xs[:shift], dim)] * size,
            )


@pytest.mark.ranks(1, 3, 4)
def test_even_exchanges(world):
    for group in groups_of(world):
        size, rank = dist.get_world_size(group), utils.get_group_local_rank(group)
        inputs = [random(world, r, 3, 2 * size).t() for r in range(size)]
        check(
            world,
            group,
            inputs,
            lambda x: utils.differentiable_all_to_all(x, (size, 6), group),
            lambda xs: [torch.stack([x.chunk(size)[r].flatten() for x in xs]) for r in range(size)],
        )
        check(
            world,
            group,
            inputs,
            lambda x: utils.p2p_exchange(x, size - 1 - rank, group),
            lambda xs: xs[::-1],
        )


@pytest.mark.ranks(4, sanitize=True)
def test_uneven_exchanges(world):
    groups = list(groups_of(world))

    @settings(max_examples=6)
    @given(st.lists(st.integers(0, 3), min_size=16, max_size=16), st.sampled_from(groups))
    def run(counts, group):
        size, rank = dist.get_world_size(group), dist.get_rank(group)
        table = torch.tensor(counts[: size * size], device=world.device).view(size, size)
        sent, received = table[rank], table[:, rank]
        assert_close(utils.exchange_splits_via_all_to_all(sent, group), received)
        assert_close(utils.gather_counts_via_all_gather(sent, group, size), table)

        def exchange(xs):
            pieces = [x.split(row) for x, row in zip(xs, table.tolist(), strict=True)]
            return [torch.cat(column) for column in zip(*pieces, strict=True)]

        def start(x):
            return utils.differentiable_all_to_all_single_async(x, sent, received.tolist(), group)

        inputs = [random(world, r, rows, 2) for r, rows in enumerate(table.sum(1).tolist())]
        for collective in [
            lambda x: utils.differentiable_all_to_all_single(x, sent.tolist(), received, group),
            lambda x: utils.wait_async_tensor(utils.wait_async_tensor(start(x))),
            lambda x: start(x) * 1,
        ]:
            check(world, group, inputs, collective, exchange, second_order=False)
        check(
            world,
            group,
            [random(world, r, rows, 2) for r, rows in enumerate(counts[:size])],
            lambda x: utils.differentiable_variable_all_gather(x, counts[:size], group),
            lambda xs: [torch.cat(xs)] * size,
        )

    run()


@pytest.mark.ranks(2)
def test_async_exchange_returns_before_the_peer_joins(world):
    x = torch.full((2,), float(world.rank), device=world.device)
    returned = world.tmp_path / "returned"
    while world.rank == 1 and not returned.exists():
        time.sleep(0.001)
    pending = utils.differentiable_all_to_all_single_async(x, [1, 1], [1, 1], None)
    returned.touch()
    for _ in range(2):
        result = utils.wait_async_tensor(pending)
        assert type(result) is torch.Tensor
        assert result.tolist() == [0, 1]
    assert utils.wait_async_tensor(x) is x


@pytest.mark.ranks(2)
def test_one_collective_each_way(world):
    x = torch.ones(2, 2, device=world.device, requires_grad=True)
    for call, counts in [
        (lambda: utils.differentiable_all_reduce(x, "avg", None), {"all_reduce": 2}),
        (lambda: utils.differentiable_all_to_all(x, x.shape, None), {"all_to_all": 2}),
        (lambda: utils.p2p_exchange(x, 1 - world.rank), {"send": 2, "recv": 2}),
        (lambda: utils.differentiable_all_gather_concat(x, None, 2, 1), None),
        (lambda: utils.differentiable_variable_all_gather(x, [2, 2], None), None),
        (lambda: utils.differentiable_reduce_scatter(x, 2, 1, "sum", None), None),
    ]:
        with CommMode() as comm:
            call().mul_(2).sum().backward()  # A result is the caller's to change.
        comm.assert_counts(**counts or {"all_gather": 1, "reduce_scatter": 1})


@pytest.mark.ranks(2)
def test_bad_arguments_are_refused_before_communicating(world):
    x = torch.ones(3, 2, device=world.device)
    first_only = dist.new_group([0])
    with CommMode() as comm:
        for message, function, *args in [
            ("op must be one of", utils.differentiable_all_reduce, x, "median", None),
            ("op must be one of", utils.differentiable_all_reduce, x, 0, None),
            ("op must be one of", utils.differentiable_all_reduce, x, dist.ReduceOp.BAND, None),
            ("dev_num must be", utils.differentiable_reduce_scatter, x, 3, 0, "sum", None),
            ("divisible", utils.differentiable_reduce_scatter, x, 2, 0, "sum", None),
            ("concat_size must", utils.differentiable_all_gather_concat, x, None, 4, 0),
            ("concat_dim 2", utils.differentiable_all_gather_concat, x, None, 2, 2),
            ("rank_list", utils.differentiable_all_gather_concat, x, None, 2, 0, [0, 0]),
            ("output_shape", utils.differentiable_all_to_all, x.t(), (5,), None),
            ("add up to 2", utils.differentiable_all_to_all_single, x, [1, 1], [1, 1], None),
            ("must hold 2", utils.differentiable_all_to_all_single, x, [1, 2], [-1, 4], None),
            ("gives this rank 1", utils.differentiable_variable_all_gather, x, [1, 1], None),
            ("world_size must", utils.gather_counts_via_all_gather, x, None, 3),
            ("peer_rank", utils.p2p_exchange, x, 2),
        ]:
            with pytest.raises(ValueError, match=message):
                function(*args)
        if world.rank == 1:
            with pytest.raises(ValueError, match="not a member"):
                utils.differentiable_all_reduce(x, "sum", first_only)
    comm.assert_counts()


@pytest.mark.ranks(4)
def test_the_group_cache_forgets_destroyed_groups(world):
    ranks = [world.rank % 2 + 2, world.rank % 2]
    key = str(tuple(sorted(ranks)))
    earlier = dict(utils.EXISTING_COMM_GROUPS)  # Groups outlive a test on warm ranks.
    group = get_or_create_group(ranks)
    assert dict(utils.EXISTING_COMM_GROUPS) == {**earlier, key: group}
    assert get_or_create_group(ranks) is group
    assert utils.differentiable_all_reduce(torch.ones((), device=world.device), "sum", group) == 2
    dist.destroy_process_group(group)
    assert key not in utils.EXISTING_COMM_GROUPS
    assert earlier == utils.EXISTING_COMM_GROUPS
