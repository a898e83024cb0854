"""Cases that a sharded tensor easily gets wrong without a word."""

import pytest
import torch
from torch.nn import functional

from hyper_parallel.core.dtensor import Replicate, Shard
from hyper_parallel.testing import CommMode
from tests.core.dtensor.helpers import assert_like_plain, assert_whole, place, terms, values

pytestmark = pytest.mark.ranks(4)
R, S0, S1 = Replicate(), Shard(0), Shard(1)


@pytest.mark.parametrize(
    ("shape", "new", "moves"),
    [
        ((10, 3), (6, 5), True),
        ((10, 3), (30,), True),
        ((6, 4), (2, 12), True),
        ((7, 2), (14,), False),
        ((8, 3), (4, 6), False),
        ((10, 6), (10, 1, 2, 3), False),
    ],
)
def test_reshape_across_uneven_shards(world, shape, new, moves):
    mesh = world.mesh(x=4)
    result = assert_like_plain(lambda x: x.reshape(new), mesh, (values(world, *shape), S0))
    assert result.placements == ((R,) if moves else (S0,))


def test_extremes_with_an_empty_shard(world):
    mesh, negative = world.mesh(x=4), -values(world, 6, 3).abs()
    assert_like_plain(lambda x: x.amax(0), mesh, (negative, S0))
    assert_like_plain(lambda x: x.neg().min(), mesh, (negative, S0))
    assert_whole(place(negative.long() - 1, mesh, S0).amax(), (negative.long() - 1).amax())
    assert_whole(place(negative < 0, mesh, S0).all(0), (negative < 0).all(0))
    negative[3, 1] = torch.nan
    assert_whole(place(negative, mesh, S0).amax(0), negative.amax(0))
    assert_whole(place(negative, mesh, S0).amin(0), negative.amin(0))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_backward_of_rotate_half(world, dim):
    def by_slices(x):
        return torch.cat([-x[..., 3:], x[..., :3]], -1) * x

    def by_one_chunk(x):
        return -x.chunk(2, -1)[1]

    for rotate in (by_slices, by_one_chunk):
        assert_like_plain(rotate, world.mesh(x=4), (values(world, 2, 5, 6), Shard(dim)))


def test_scalar_added_to_a_partial(world):
    x, total = terms(world, world.mesh(x=4), 5)
    assert_whole(x + 1, total + 1)
    assert_whole(1 - x, 1 - total)
    assert_whole(x + torch.tensor(2.0), total + 2)
    assert_whole(x.add_(3), total + 3)
    assert_whole(x.fill_(2), torch.full_like(total, 2))


def test_only_linear_operators_keep_a_partial(world):
    x, total = terms(world, world.mesh(x=4), 3, 3)
    for function in (torch.abs, torch.relu, lambda t: t * t, lambda t: 1 / t, torch.Tensor.long):
        with CommMode() as comm:
            result = function(x)
        comm.assert_counts(all_reduce=1)
        assert_whole(result, function(total))
    with comm:
        result = ((x + x.t()) * 2 - x / 3).sum(0)
    comm.assert_counts()
    assert_whole(result, ((total + total.t()) * 2 - total / 3).sum(0))


@pytest.mark.parametrize("rows", [10, 6, 1])
def test_means_over_uneven_and_empty_shards(world, rows):
    mesh, x = world.mesh(x=4), values(world, rows, 3)
    target = torch.arange(rows, device=world.device) % 3
    weight = values(world, 3).abs()
    assert_like_plain(lambda x: x.mean(), mesh, (x, S0))
    assert_like_plain(lambda x: x.mean(0), mesh, (x, S0))
    assert_like_plain(functional.mse_loss, mesh, (x, S0), (x.cos(), R))
    assert_like_plain(
        lambda x, target, weight: functional.cross_entropy(x, target, weight / 4, ignore_index=1),
        mesh,
        (x, S0),
        (target, S0),
        ((weight * 4).long() + 1, R),
    )


@pytest.mark.parametrize("dim", [0, 1, 2, 3])
def test_convolution_sharded_on_any_dim(world, dim):
    result = assert_like_plain(
        lambda x, weight, bias: functional.conv2d(x, weight, bias, padding=1),
        world.mesh(x=4),
        (values(world, 3, 2, 5, 4), Shard(dim)),
        (values(world, 3, 2, 3, 3), R),
        (values(world, 3), R),
    )
    assert (result.placements == (S0,)) == (dim == 0)


def test_squeeze_goes_by_the_whole_shape(world):
    assert_like_plain(lambda x: x.squeeze(), world.mesh(x=4), (values(world, 4, 1, 2), S0))


def test_what_models_do_needs_no_communication(world):
    mesh = world.mesh(x=4)
    q = place(values(world, 2, 4, 3, 2).requires_grad_(), mesh, S1)
    table = place(values(world, 9, 2).requires_grad_(), mesh, S0)
    tokens = place(torch.tensor([8, 0, 4], device=world.device), mesh, R)
    with CommMode() as comm:
        by_hand = (q @ q.mT).softmax(-1) @ q
        fused = functional.scaled_dot_product_attention(q, q, q, is_causal=True)
        mixed = torch.einsum("bhsd,bhtd->bhst", by_hand, fused).sort().values
        (mixed.sum() + functional.embedding(tokens, table).sum()).backward()
    comm.assert_counts()
    assert (q.grad.placements, table.grad.placements) == ((S1,), (S0,))


def test_a_kernel_that_conjugates_lazily(world):
    whole = torch.view_as_complex(values(world, 2, 3, 2, 2))
    for placement in (S0, S1):
        assert_whole(place(whole, world.mesh(x=4), placement).pinverse(), whole.pinverse())


@pytest.mark.parametrize("rows", [9, 12])
def test_statistics_over_a_sharded_dim_do_not_gather_it(world, rows):
    mesh, whole = world.mesh(a=2, b=2), values(world, rows, 3)
    whole[:, 0], whole[2, 1], whole[-1, 1] = -torch.inf, 9, 9
    whole[4:6, 2] = torch.nan
    for function in (
        lambda x: x.argmax(0),
        lambda x: torch.stack(x.min(0, keepdim=True)),
        lambda x: x.topk(2, 0).values,
        lambda x: x.logsumexp(0),
        lambda x: torch.stack(torch.std_mean(x[:, 1:] + 1000, 0)),
    ):
        with CommMode() as comm:
            result = function(place(whole, mesh, S0, S0))
        assert_whole(result, function(whole))
        assert not any(r.kind == "all_gather" and r.dtype is whole.dtype for r in comm.records)


def test_second_derivative_of_an_embedding_with_empty_shards(world):
    mesh, tokens = world.mesh(a=2, b=2), torch.tensor([[2, 0, 2]], device=world.device)

    def slope(table, tokens):
        rows = functional.embedding(tokens, table)
        return torch.autograd.grad(rows.sin().sum(), table, create_graph=True)[0]

    assert_like_plain(slope, mesh, (values(world, 3, 1), S0, S1), (tokens, R, R))
    assert_like_plain(slope, mesh, (values(world, 3, 2), S0, R), (tokens, R, S0))


def test_a_partial_gradient_stays_so_when_autograd_copies_it(world):
    mesh, whole = world.mesh(x=4), values(world, 4, 4)
    weight, kept = place(whole.clone().requires_grad_(), mesh, R), []
    weight.register_hook(kept.append)
    with CommMode() as comm:
        (place(whole, mesh, S0) * weight[0]).sum().backward()
    comm.assert_counts()
    assert_whole(weight.grad[0], whole.sum(0))


def test_channels_last_is_kept(world):
    whole = values(world, 5, 2, 3, 3).contiguous(memory_format=torch.channels_last)
    x = place(whole, world.mesh(x=4), S0).contiguous(memory_format=torch.channels_last)
    ours, theirs = (
        functional.max_pool2d(functional.pad(torch.cat([t, t], 1), (1, 0)), 2, 1)
        for t in (x, whole)
    )
    assert ours.stride() == theirs.stride()
    assert_whole(ours, theirs)
