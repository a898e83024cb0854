import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.core.dtensor import DeviceMesh, InnerShard, Partial, Replicate, Shard
from hyper_parallel.core.utils.shape_utils import (
    compute_local_shape_and_global_offset,
    compute_local_shape_and_global_offset_by_ceil_chunk,
)
from tests.core.dtensor.helpers import place, values


@given(st.integers(0, 40), st.integers(1, 9))
def test_shards_are_those_of_torch_chunk(size, count):
    chunks = [len(chunk) for chunk in torch.arange(size).chunk(count)]
    chunks += [0] * (count - len(chunks))
    for rank, length in enumerate(chunks):
        found = compute_local_shape_and_global_offset_by_ceil_chunk((3, size), -1, count, rank)
        assert found == ((3, length), (0, sum(chunks[:rank])))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [((2, 4, 0), "shard_dim"), ((0, 0, 0), "shard_count"), ((0, 4, 4), "shard_rank")],
)
def test_bad_chunk_arguments_are_named(arguments, name):
    with pytest.raises(ValueError, match=name):
        compute_local_shape_and_global_offset_by_ceil_chunk((6, 2), *arguments)


def test_placements_are_values():
    everything = [Shard(0), Shard(dim=1), InnerShard(0), Replicate(), Partial(), Partial("max")]
    assert len(set(everything)) == 6
    assert pickle.loads(pickle.dumps(everything)) == copy.deepcopy(everything) == everything
    assert Shard(1).is_shard(1) and not Shard(1).is_shard(0) and Partial("mean").is_partial("avg")
    with pytest.raises(AttributeError, match="immutable"):
        Shard(0).dim = 1
    with pytest.raises(TypeError, match="int dim"):
        Shard("0")
    with pytest.raises(ValueError, match="median"):
        Partial("median")


@pytest.mark.ranks(4)
def test_order_of_cuts_on_one_dim(world):
    mesh = world.mesh(dp=2, tp=2)
    dp, tp = mesh.get_coordinate()
    whole = values(world, 7, 2)
    for placements, expected in [
        ((Shard(0), Shard(0)), whole.chunk(2)[dp].chunk(2)[tp]),
        ((InnerShard(0), Shard(0)), whole.chunk(2)[tp].chunk(2)[dp]),
    ]:
        assert torch.equal(place(whole, mesh, *placements).to_local(), expected)
        shape, offset = compute_local_shape_and_global_offset(whole.shape, mesh, placements)
        assert torch.equal(whole[offset[0] : offset[0] + shape[0]], expected)


@pytest.mark.ranks(3)
def test_rank_outside_the_mesh_holds_nothing(world):
    mesh = DeviceMesh(world.device.type, [0, 2])
    whole = values(world, 5, 3)
    result = (place(whole, mesh, Shard(0)).t() * 2).sum(1).cos()
    assert result.shape == (3,)
    if world.rank == 1:
        assert result.to_local().numel() == result.full_tensor().numel() == 0
        assert compute_local_shape_and_global_offset((5, 3), mesh, [Shard(0)]) == ((0,), ())
    else:
        torch.testing.assert_close(result.full_tensor(), (whole * 2).sum(0).cos())
