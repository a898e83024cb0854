"""In-place and out= forms, and writes through views."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hyper_parallel.core.dtensor import Partial, Replicate, Shard
from hyper_parallel.core.utils import clip_grad_norm_
from tests.core.dtensor.helpers import assert_like_plain, assert_whole, place, terms, values

pytestmark = pytest.mark.ranks(3)
R, S0, S1 = Replicate(), Shard(0), Shard(1)


def test_write_to_a_slice_of_the_sharded_dim(world):
    whole = values(world, 10, 2)
    x = place(whole, world.mesh(x=3), S0)
    for tensor in (x, whole):
        tensor[2:7].zero_()
        tensor[-1] = 5
        tensor[tensor < 0] = -1
    assert_whole(x, whole)
    assert x.placements == (S0,)


VIEWS = [
    lambda t: t[1:] if t.ndim and len(t) > 1 else t,
    lambda t: t[..., ::2] if t.ndim else t,
    lambda t: t[-1] if t.ndim else t,
    lambda t: t.transpose(0, -1),
    lambda t: t.diagonal() if t.ndim == 2 else t.unsqueeze(0),
    lambda t: t.view(-1) if t.is_contiguous() else t.detach(),
    lambda t: t.chunk(2)[0] if t.ndim else t,
]
WRITES = [
    lambda t: t.mul_(-2),
    lambda t: t.add_(1),
    lambda t: t.copy_(t.cumsum(0)),
    lambda t: torch.abs(t, out=t),
    lambda t: torch._foreach_add_([t], 3),
]


def test_any_program_of_views_and_writes(world):
    mesh = world.mesh(x=3)
    steps = st.tuples(st.integers(0, 7), st.sampled_from(VIEWS + WRITES))

    @settings(max_examples=60)
    @given(st.sampled_from([S0, S1, Partial()]), st.lists(steps, min_size=4, max_size=12))
    def check(placement, program):
        plain = [values(world, 5, 4)]
        placed = [place(plain[0], mesh, placement)]
        for index, step in program:
            for tensors in (plain, placed):
                result = step(tensors[index % len(tensors)])
                if step in VIEWS:
                    tensors.append(result)
        for ours, theirs in zip(placed, plain, strict=True):
            assert_whole(ours, theirs)

    check()


@pytest.mark.parametrize("placement", [S0, S1], ids=str)
def test_gradient_of_a_write_through_a_view(world, placement):
    def overwrite(x, y):
        x = x * 2
        x[1:3].mul_(y)
        return x.sin()

    assert_like_plain(
        overwrite, world.mesh(x=3), (values(world, 5, 4), placement), (values(world, 2, 4), S0)
    )


def test_in_place_keeps_the_placement(world):
    mesh, whole = world.mesh(x=3), values(world, 4, 5)
    partial, total = terms(world, mesh, 4, 5)
    for placement in (R, S0, S1):
        x = place(whole, mesh, placement)
        assert x.add_(partial).mul_(place(whole, mesh, S1)).cumsum_(0) is x
        assert x.placements == (placement,)
        assert_whole(x, ((whole + total) * whole).cumsum(0))
    assert_whole(place(whole, mesh, S0).norm().sub_(100), whole.norm() - 100)


def test_out_forms(world):
    mesh, whole = world.mesh(x=3), values(world, 4, 5)
    x, out = place(whole, mesh, S0), place(torch.zeros_like(whole), mesh, S1)
    assert torch.add(x, x, out=out) is out and out.placements == (S1,)
    assert_whole(out, whole * 2)
    empty = place(whole.new_empty(0, dtype=torch.float64), mesh, R)
    assert_whole(torch.sum(x, 0, out=empty), whole.double().sum(0))
    outs = torch.max(x, 0, out=(x.new_empty(2), x.new_empty(5, dtype=torch.long)))
    for ours, theirs in zip(outs, whole.max(0), strict=True):
        assert_whole(ours, theirs)
    rank = x.new_zeros((), dtype=torch.long)
    torch.linalg.matrix_rank(x, out=rank)
    assert rank.item() == 4
    torch.ops.aten.neg.out(x, out=out)
    assert_whole(out, -whole)
    assert_whole(torch.nn.init.eye_(out), torch.eye(4, 5, device=world.device))
    with pytest.raises(RuntimeError, match="can't be cast"):
        torch.add(x, x, out=x.long())


def test_in_place_changes_of_shape(world):
    mesh, whole = world.mesh(x=3), values(world, 4, 5)
    x = place(whole, mesh, S0)
    alias = x.detach()
    x.unsqueeze_(0).transpose_(1, 2).squeeze_(0).neg_()
    assert x.placements == (S1,)
    assert_whole(x, -whole.t())
    assert_whole(alias.resize_(2, 3), -whole.view(-1)[:6].view(2, 3))
    assert_whole(alias.set_(x), -whole.t())
    with pytest.raises(RuntimeError, match="contiguous"):
        x.resize_(3)
    with pytest.raises(TypeError, match="another DTensor"):
        x.set_()
    with pytest.raises(NotImplementedError, match="as_strided"):
        place(whole, mesh, S0)[:, 1:].as_strided((2,), (1,))


def test_write_through_a_view_that_the_shard_cannot_give(world):
    mesh, whole = world.mesh(x=3), values(world, 3, 2, 4)
    local = whole[world.rank][None].mT.contiguous().mT
    x = type(place(whole, mesh, S0)).from_local(local, mesh, [S0])
    x.view(3, 8)[:, 2].zero_()
    whole.view(3, 8)[:, 2].zero_()
    assert_whole(x, whole)


def test_a_write_to_a_saved_tensor_is_noticed(world):
    mesh, whole = world.mesh(x=3), values(world, 3, 3)
    for function in (torch.mul, torch.nn.functional.linear):
        x, saved = place(whole.clone().requires_grad_(), mesh, R), place(whole, mesh, S0)
        for _ in range(2):
            loss = function(x, saved).sum()
            saved.mul_(2)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def test_leaves_do_not_share_a_gradient(world):
    mesh, whole = world.mesh(x=3), values(world, 5, 4)
    for reduce in (lambda local: local.sum(), lambda local: (local * 1).sum()):
        a, b, c = (place(whole.clone().requires_grad_(), mesh, S0) for _ in range(3))
        for _ in range(2):
            reduce(a.to_local() + b.to_local() + c.redistribute(mesh, [S0]).to_local()).backward()
        for leaf in (a, b, c):
            assert_whole(leaf.grad, torch.full_like(whole, 2))
    given = torch.ones_like(a.to_local())
    a.grad = None
    a.to_local().backward(given)
    a.grad.zero_()
    assert given.all()


def test_a_second_call_does_what_the_first_did(world):
    whole = values(world, 5, 4)
    x = place(whole, world.mesh(x=3), S0)
    for _ in range(2):
        assert torch.zeros_like(x, requires_grad=True).requires_grad
        assert not torch.zeros_like(x).requires_grad
        for inplace in (False, True):
            copy = x.clone()
            assert (torch.nn.functional.relu(copy, inplace) is copy) == inplace
            assert_whole(copy, whole.relu() if inplace else whole)


def test_gradient_of_a_foreach_write_through_a_view(world):
    def scale_row(x, y):
        x = x * 2
        torch._foreach_mul_([x[1]], [y])
        return x.sin()

    for placement in (R, S0):
        assert_like_plain(
            scale_row, world.mesh(x=3), (values(world, 5, 4), placement), (values(world, 4), R)
        )


def test_one_call_writes_two_gathered_views(world):
    mesh, whole = world.mesh(x=3), values(world, 4, 3)
    leaves = [[part.clone().requires_grad_() for part in whole.chunk(2)]]
    leaves.append([place(leaf, mesh, R) for leaf in leaves[0]])
    # The gradients of `cat` are slices of a sharded tensor.
    for parts, weights in zip(leaves, (whole, place(whole, mesh, S0)), strict=True):
        (torch.cat(parts) * weights).sum().backward()
        clip_grad_norm_(parts, 0.1)
        parts[0].grad.add_(1)
    for theirs, ours in zip(*leaves, strict=True):
        assert_whole(ours.grad, theirs.grad)


def test_what_shares_memory_with_a_dtensor(world):
    mesh, whole = world.mesh(x=3, one=1), values(world, 3, 3)
    x = place(whole, mesh, R, S0)
    x.full_tensor().zero_()
    x.redistribute(mesh, [R, R]).zero_()
    x.to_local().requires_grad_()
    assert not x.to_local().requires_grad
    x.to_local().neg_()
    x.redistribute(mesh, x.placements).mul_(2)
    assert_whole(x, whole * -2)
    assert x.share_memory_().is_shared()


def test_autograd_follows_or_refuses_a_write_to_shared_memory(world):
    mesh, whole = world.mesh(x=3), values(world, 3, 3)
    x = place(whole.clone().requires_grad_(), mesh, S0)
    y = x * 1
    with pytest.raises(RuntimeError, match="modified inplace"):
        y.to_local().mul_(2)
    y = x * 1
    y.redistribute(mesh, [S0]).mul_(2)
    y.sin().sum().backward()
    assert_whole(x.grad, 2 * (2 * whole).cos())
