import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed import tensor as torch_dtensor

import hyper_parallel as hp
from hyper_parallel.core import dtensor as our_dtensor
from hyper_parallel.testing import CommMode, Divergence, assert_replicated

pytestmark = pytest.mark.ranks(4)


def test_one_last_bit(world):
    values = torch.tensor([1.0, torch.nan, -0.0 if world.rank else 0.0], device=world.device)
    with CommMode() as comm:
        assert_replicated(values)
        assert_replicated([values.bfloat16(), values[:0], values[0].bool(), values[::2]])
    comm.assert_counts()
    if world.rank == 2:
        values[0] += 2**-23
    with pytest.raises(Divergence) as failure:
        assert_replicated(values)
    lines = str(failure.value).splitlines()
    assert (
        lines[0]
        == "divergence: tensor: replicas 0 and 2 differ in 1 of 3 elements, by up to 1.19e-07"
    )
    assert [line.split() for line in lines[1:3]] == [
        ["ranks", "0-1,", "3", "value", "1"],
        ["rank", "2", "value", "2"],
    ]


def test_shape_dtype_and_presence(world):
    with pytest.raises(Divergence, match=r"in shape: \[0\] and \[1\]"):
        assert_replicated(torch.ones(world.rank))
    with pytest.raises(Divergence, match="in dtype"):
        assert_replicated(torch.ones(1, dtype=torch.half if world.rank else torch.float))
    with pytest.raises(Divergence, match="bias: other replicas have it, but not rank 3"):
        assert_replicated(nn.Linear(2, 2, bias=world.rank < 3))


def test_a_module_within_groups(world):
    mesh = world.mesh(dp=2, tp=2)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(world.device)
    model(torch.randn(3, 2, device=world.device) + world.rank % 2).sum().backward()
    assert_replicated(model, mesh["dp"], gradients=True)
    assert_replicated(model, dist.new_group([0, 2]))
    low = world.rank // 2 * 2
    with pytest.raises(Divergence, match=rf"1\.running_mean: replicas {low} and {low + 1} differ"):
        assert_replicated(model, mesh.get_group("tp"))
    model[0].bias.grad += world.rank
    assert_replicated(model[0].bias)
    with pytest.raises(Divergence, match=r"tensor\.grad"):
        assert_replicated(model[0].bias, gradients=True)


@pytest.mark.parametrize("library", [torch_dtensor, our_dtensor], ids=["torch", "ours"])
def test_a_dtensor_is_compared_along_its_replicated_axes(world, library):
    mesh = world.mesh(dp=2, tp=2)
    whole = torch.randn(3, 2, device=world.device)
    tensor = library.distribute_tensor(whole, mesh, [library.Replicate(), library.Shard(0)])
    assert_replicated(tensor)
    per_replica = library.DTensor.from_local(
        whole + world.rank // 2, mesh["tp"], [library.Replicate()]
    )
    assert_replicated(per_replica)
    with pytest.raises(Divergence, match="replicas 0 and 2 differ"):
        assert_replicated(per_replica, dist.group.WORLD)
    if world.rank == 3:
        tensor.to_local().add_(1)
    with pytest.raises(Divergence, match="replicas 1 and 3 differ"):
        assert_replicated(tensor)


@pytest.mark.parametrize(
    ("shard", "stage_class"),
    [(fsdp.fully_shard, pipelining.PipelineStage), (hp.fully_shard, hp.PipelineStage)],
    ids=["torch", "ours"],
)
@pytest.mark.ranks(4)
def test_the_replicas_of_a_hybrid_sharded_stage(world, shard, stage_class):
    mesh = world.mesh(pp=2, replicate=2, dp=1)
    index = mesh.get_local_rank("pp")
    layer = shard(nn.Linear(2, 3 + index, device=world.device), mesh=mesh["replicate", "dp"])
    stage = stage_class(layer, index, 2, world.device, group=mesh.get_group("pp"))
    assert_replicated(stage, mesh["replicate"])
    layer.bias.detach().to_local().add_(world.rank % 2)
    with pytest.raises(Divergence, match=f"bias: replicas {2 * index} and {2 * index + 1} differ"):
        assert_replicated(stage, mesh["replicate"])


@pytest.mark.ranks(2)
def test_a_mesh_of_several_axes_is_refused(world):
    with pytest.raises(ValueError, match="this mesh has 2 axes"):
        assert_replicated(torch.ones(1), world.mesh(dp=1, tp=2))
