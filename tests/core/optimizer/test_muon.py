import pytest
import torch
import torch.distributed.tensor as torch_dtensor
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.placement_types import _StridedShard

from hyper_parallel import Muon, Replicate, Shard
from hyper_parallel.core.dtensor import InnerShard
from hyper_parallel.core.optimizer import muon
from hyper_parallel.testing import CommMode
from tests.core.optimizer.helpers import (
    MATRICES,
    assert_identical,
    assert_train_alike,
    make_params,
    params_of,
    set_grads,
    sharded_params,
    swapped,
    train,
)


@given(
    shape=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    arguments=st.fixed_dictionaries(
        {
            "lr": st.sampled_from([0.1, torch.tensor([0.02])]),
            "nesterov": st.booleans(),
            "ns_steps": st.integers(0, 5),
            "adjust_lr_fn": st.sampled_from([None, "original", "match_rms_adamw"]),
        }
    ),
)
def test_plain_parameters_match_torch(shape, dtype, arguments):
    theirs, ours = (k(make_params([shape], dtype), **arguments) for k in (torch.optim.Muon, Muon))
    assert_train_alike(theirs, ours)


def test_bfloat16_momentum_is_not_normalised_in_place():
    optimizer = Muon(make_params([(4, 6)], torch.bfloat16), momentum=0.5, nesterov=False)
    train(optimizer, steps=[0])
    [param] = params_of(optimizer)
    assert_identical(optimizer.state[param]["momentum_buffer"], param.grad / 2)


@pytest.mark.parametrize(
    ("group", "error", "message"),
    [
        ({"ns_steps": 100}, ValueError, "ns_steps"),
        ({"ns_coefficients": (1, 2)}, ValueError, "3 values"),
        ({"params": [torch.ones(3)]}, ValueError, "2D"),
        ({"params": [torch.ones(2, 2, dtype=torch.complex64)]}, RuntimeError, "complex"),
        ({}, RuntimeError, "sparse"),
    ],
)
def test_a_bad_group_is_refused_before_anything_changes(group, error, message):
    optimizer = Muon(make_params(MATRICES))
    optimizer.add_param_group({"params": [torch.ones(2, 2)], **group})
    set_grads(optimizer, 0)
    params_of(optimizer)[-1].grad = params_of(optimizer)[-1].grad.to_sparse()
    with pytest.raises(error, match=message):
        optimizer.step()
    assert not optimizer.state
    assert_identical(params_of(optimizer)[:-1], make_params(MATRICES))


def assert_matches_torch(world, params, wrap=lambda optimizer: optimizer, shapes=MATRICES):
    theirs = torch.optim.Muon(make_params(shapes, device=world.device), lr=0.1)
    ours = wrap(Muon(params, lr=0.1))
    train(theirs, ours, steps=[0], skip={3})
    assert_train_alike(theirs, ours, steps=[1])
    return ours


def counted_step(optimizer):
    with CommMode() as comm:
        optimizer.step()
    return comm


@pytest.mark.ranks(1, 3, 4)
def test_one_axis_takes_two_collectives_for_all_matrices(world):
    placements = [[Shard(0)], [Shard(0)], [Shard(1)], [Replicate()], [Shard(1)]]
    ours = assert_matches_torch(world, sharded_params(world.mesh(dp=-1), placements, MATRICES))
    counted_step(ours).assert_counts(all_to_all=2 * (world.size > 1))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("placements", "collectives"),
    [
        ([Replicate(), Shard(0)], 3),
        ([Shard(0), Shard(1)], 4),
        ([Shard(0), Shard(0)], 4),
        ([InnerShard(0), Shard(0)], 4),
        ([Replicate(), Replicate()], 2),
    ],
    ids=str,
)
def test_two_axes(world, placements, collectives):
    params = sharded_params(world.mesh(dp=2, tp=2), [placements], MATRICES)
    counted_step(assert_matches_torch(world, params)).assert_counts(all_to_all=collectives)


@pytest.mark.ranks(4)
def test_each_matrix_is_orthogonalised_once_and_ranks_share_them(world, monkeypatch):
    seen, orthogonalise = [], muon._orthogonalise
    monkeypatch.setattr(muon, "_orthogonalise", lambda *a: seen.append(a[1]) or orthogonalise(*a))
    mesh = world.mesh(replicate=2, shard=2)
    train(Muon(sharded_params(mesh, [[Replicate(), Shard(0)]], [(6, 4)] * 8)), steps=[0])
    assert [matrix.shape for matrix in seen] == [(6, 4)] * 2


@pytest.mark.ranks(2)
def test_the_matrices_are_in_memory_twice_at_most(world):
    params = sharded_params(world.mesh(dp=-1), [[Shard(0)]], [(32, 64)] * 16)
    optimizer = Muon(params, ns_steps=1)
    train(optimizer, steps=[0])
    with world.memory() as memory:
        optimizer.step()
    in_bfloat16 = 2 * sum(param.to_local().numel() for param in params)
    assert memory.peak_bytes <= 2.2 * in_bfloat16


@pytest.mark.ranks(4)
def test_swapped_with_uneven_and_empty_shards_partitions_alike_on_all_ranks(world):
    params = sharded_params(world.mesh(dp=-1), [[Shard(0)]], MATRICES)
    ours = assert_matches_torch(world, params, lambda o: swapped(o, swap_times=2, min_numel=18))
    counted_step(ours).assert_counts(all_to_all=2 * 3)  # Two partitions, and the resident state.


@pytest.mark.ranks(4)
def test_torchs_dtensor_with_strided_shards(world):
    placements, shapes = [[_StridedShard(0, split_factor=2), torch_dtensor.Shard(0)]], [(8, 5)] * 4
    params = sharded_params(world.mesh(dp=2, tp=2), placements, shapes, torch_dtensor)
    assert_matches_torch(world, params, swapped, shapes)


@pytest.mark.ranks(3)
def test_a_mesh_out_of_rank_order_that_leaves_a_rank_out(world):
    params = sharded_params(DeviceMesh(world.device.type, [2, 0]), [[Shard(0)]], MATRICES)
    if world.rank == 1:
        for param in params:
            param.grad = torch.zeros_like(param)
        counted_step(Muon(params)).assert_counts()
    else:
        assert_matches_torch(world, params)
