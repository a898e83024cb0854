import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from hyper_parallel import DTensor, Partial, Replicate, Shard, clip_grad_norm_, distribute_tensor
from hyper_parallel.testing import CommMode

ORDERS = [2.0, 1.0, 3.5, math.inf, -math.inf, 0.0]
SHAPES = [(5, 3), (1, 4), (4, 2), (3, 1)]


def whole_params(world, shapes=SHAPES):
    torch.manual_seed(1)
    params = [nn.Parameter(torch.zeros(shape, device=world.device)) for shape in shapes]
    for param in params:
        param.grad = torch.randn(param.shape).to(world.device)
    return params


def place(whole, mesh, placements):
    """A parameter like `whole`. A Partial gradient is split into terms of mixed signs."""
    if mesh is None:
        param = nn.Parameter(whole.detach().clone())
        param.grad = whole.grad.clone()
        return param
    settled = [Replicate() if p.is_partial() else p for p in placements]
    param = nn.Parameter(distribute_tensor(whole.detach(), mesh, settled, src_data_rank=None))
    local = distribute_tensor(whole.grad, mesh, settled, src_data_rank=None).to_local().clone()
    for axis, placement in enumerate(placements):
        if placement.is_partial():
            is_first = mesh.get_local_rank(axis) == 0
            factors = {"sum": (3, -2), "avg": (5, -3)}.get(placement.reduce_op)
            local = local * factors[not is_first] if factors else local - int(is_first)
    param.grad = DTensor.from_local(local, mesh, placements, shape=whole.shape)
    return param


def check(wholes, params, order, others=(), **options):
    expected = nn.utils.clip_grad_norm_([*wholes, *others], 0.05, order)
    with CommMode() as comm:
        norm = clip_grad_norm_(iter(params), 0.05, order, **options)
    assert type(norm) is torch.Tensor
    # With no parameters, only a real backend can tell the device.
    assert_close(norm, expected, rtol=1e-5, atol=1e-5, check_device=bool(params))
    for whole, param in zip(wholes, params, strict=True):
        grad = param.grad.full_tensor() if isinstance(param, DTensor) else param.grad
        assert_close(grad, whole.grad)
    return comm


@pytest.mark.ranks(4)
def test_any_mix_gives_the_single_process_norm(world):
    mesh = world.mesh(dp=2, tp=2)
    settled = st.sampled_from([Replicate(), Shard(0), Shard(1)])
    any_kind = settled | st.sampled_from([Partial(), Partial("avg")])
    homes = st.one_of(
        st.just((None, None)),
        st.tuples(st.just(mesh), st.tuples(settled, any_kind)),
        st.tuples(st.just(mesh["dp"]), st.tuples(any_kind)),
        st.tuples(st.just(mesh["tp"]), st.tuples(any_kind)),
    )

    @settings(max_examples=20)
    @given(st.lists(homes, min_size=4, max_size=4), st.sampled_from(ORDERS), st.booleans())
    def run(chosen, order, foreach):
        wholes = whole_params(world)
        params = [place(whole, *home) for whole, home in zip(wholes, chosen, strict=True)]
        comm = check(wholes, params, order, foreach=foreach)
        groups = [tuple(record.ranks) for record in comm.records]
        assert len(groups) == len(set(groups)) <= 2

    run()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("case", ["overlapping meshes", "crossed partials", "max partial"])
def test_awkward_placements(world, case):
    mesh, line = world.mesh(dp=2, tp=2), world.mesh(all=4)
    homes = {
        "overlapping meshes": [(mesh["tp"], [Shard(1)]), (line, [Shard(0)])],
        "crossed partials": [(mesh, [Partial(), Shard(0)]), (mesh, [Shard(1), Partial()])],
        "max partial": [(mesh, [Partial("max"), Shard(0)]), (line, [Replicate()])],
    }[case]
    for order in ORDERS:
        wholes = whole_params(world, SHAPES[:2])
        check(wholes, [place(w, *home) for w, home in zip(wholes, homes, strict=True)], order)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("second_stage", ["sharded", "tied", "empty"])
def test_pipeline_stages(world, second_stage):
    mesh = world.mesh(pp=2, dp=2)
    for order in ORDERS:
        wholes = whole_params(world)
        stages = [wholes, []] if second_stage == "empty" else [wholes[:3], wholes[3:]]
        stage = mesh.get_local_rank("pp")
        mine, others = stages[stage], stages[1 - stage]
        if second_stage == "tied" and stage == 1:
            mine, others = [*mine, others[0]], others[1:]
        params = [place(whole, mesh["dp"], [Shard(0)]) for whole in mine]
        if second_stage == "tied" and stage == 1:
            params[-1].is_tied_copy = True
        comm = check(mine, params, order, others, pp_group=mesh.get_group("pp"))
        comm.assert_counts(all_reduce=2 if params else 1)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_one_ranks_non_finite_value_is_seen_by_all(world, poison):
    mesh = world.mesh(replicate=2, shard=2)
    for order in (2.0, math.inf):
        param = place(whole_params(world)[0], mesh, [Replicate(), Shard(0)])
        if world.rank == 3:
            param.grad.to_local()[0, 0] = poison
        before = param.grad.to_local().clone()
        with pytest.raises(RuntimeError, match="non-finite"):
            clip_grad_norm_(param, 1.0, order, error_if_nonfinite=True)
        assert_close(param.grad.to_local(), before, equal_nan=True)
        assert str(clip_grad_norm_(param, 1.0, order).item()) == str(poison)


@pytest.mark.ranks(2)
def test_a_gradient_missing_on_one_rank_does_not_hang(world):
    whole = whole_params(world)[0]
    param = place(whole, world.mesh(dp=2), [Shard(0)])
    if world.rank == 1:
        param.grad = None
    assert_close(clip_grad_norm_([param], math.inf), whole.grad[:3].norm())


def test_plain_modules_need_no_process_group():
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 2).double())
    model[0](torch.tensor([1, 1])).sum().backward()
    model[1].bias.grad = torch.tensor([1.0, 0.0], dtype=torch.float64)
    assert_close(clip_grad_norm_(model, 1.5), torch.tensor(3.0, dtype=torch.float64))
    assert clip_grad_norm_([model[1].bias] * 2, 10, "1").item() == pytest.approx(0.5)
    assert clip_grad_norm_([], 1.0) == 0


def test_half_precision_norms_do_not_overflow():
    param = nn.Parameter(torch.zeros(4, dtype=torch.float16))
    param.grad = torch.full_like(param, 60000)
    assert clip_grad_norm_(param, 2.0) == 120000
    assert_close(param.grad, torch.ones_like(param))


@pytest.mark.parametrize(("max_norm", "order"), [(-1, 2), (math.nan, 2), (1, math.nan)])
def test_bad_numbers_are_refused(max_norm, order):
    with pytest.raises(ValueError, match="max_norm must be"):
        clip_grad_norm_([], max_norm, order)
