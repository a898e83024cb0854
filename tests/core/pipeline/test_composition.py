"""Pipelines of sharded, replicated and tensor-parallel stages."""

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from hyper_parallel import (
    ColwiseParallel,
    PipelineStage,
    Schedule1F1B,
    ScheduleZBVZeroBubble,
    Shard,
    clip_grad_norm_,
    distribute_tensor,
    fully_shard,
    parallelize_module,
)
from hyper_parallel.testing import CommMode
from tests.core.pipeline.helpers import (
    WIDTH,
    Apply,
    Case,
    assert_same_gradients,
    blocks,
    data,
    every_schedule,
    tied_blocks,
    whole_and_split,
)

pytestmark = pytest.mark.ranks(4, sanitize=True)


def sharded_case(world, kind, layers, fully_shard=fully_shard):
    mesh = world.mesh(pp=2, dp=2)

    def shard(part):
        return [fully_shard(layer, mesh=mesh["dp"]) for layer in part]

    return Case(world, kind, layers, group=mesh.get_group("pp"), prepare=shard), mesh


def data_parallel_step(world, case, mesh):
    """Step on this replica's own batch, while the reference takes the mean over all of them."""
    batches = [data(world) for _ in range(mesh["dp"].size())]
    for batch in batches:
        case.reference_step(*batch, weight=1 / len(batches))
    x, target = batches[mesh.get_local_rank("dp")]
    with CommMode() as comm:
        case.schedule.step(x, target=target)
    return [record.kind for record in comm.records if record.kind not in ("send", "recv")]


@every_schedule
def test_fully_shard_gathers_and_reduces_each_unit_once_a_step(world, kind):
    case, mesh = sharded_case(world, kind, blocks(4))
    for _ in range(2 if kind in (Schedule1F1B, ScheduleZBVZeroBubble) else 1):
        kinds = data_parallel_step(world, case, mesh)
        assert sorted(kinds) == ["all_gather"] * 2 + ["reduce_scatter"] * 2
        case.check_gradients()


@whole_and_split
def test_fully_shard_with_a_frozen_stage_eval_and_a_refused_step(world, kind):
    layers = blocks(4)
    for layer in layers[:2]:
        layer.requires_grad_(False)
    case, mesh = sharded_case(world, kind, layers)
    x, _ = data(world)
    torch.testing.assert_close(case.schedule.eval(x), case.reference(x) if case.is_last else None)
    with pytest.raises(ValueError, match="needs target="):
        case.schedule.step(x)
    data_parallel_step(world, case, mesh)
    case.check_gradients()


@pytest.mark.parametrize("shard", [fully_shard, fsdp.fully_shard], ids=["ours", "torch"])
def test_sharding_with_checkpointing_under_a_split_backward(world, shard):
    def recomputed(linear, x):
        return checkpoint(lambda y: linear(linear(y).tanh()), x, use_reentrant=False)

    layers = [Apply(recomputed) for _ in range(4)]
    case, mesh = sharded_case(world, ScheduleZBVZeroBubble, layers, shard)
    data_parallel_step(world, case, mesh)
    case.check_gradients()


def test_accumulating_steps_without_gradient_sync(world):
    case, mesh = sharded_case(world, ScheduleZBVZeroBubble, blocks(4))
    for is_last in (False, True):
        for layer in case.schedule.module.children():
            layer.set_requires_gradient_sync(is_last)
        assert ("reduce_scatter" in data_parallel_step(world, case, mesh)) == is_last
    case.check_gradients()


def test_a_sharded_weight_tied_across_ranks_counts_once_in_the_norm(world):
    case, mesh = sharded_case(world, Schedule1F1B, tied_blocks(2))
    for _ in range(2):
        data_parallel_step(world, case, mesh)
    torch.testing.assert_close(
        clip_grad_norm_(case.schedule.module, 0.1, pp_group=mesh.get_group("pp")),
        nn.utils.clip_grad_norm_(case.reference.parameters(), 0.1),
    )
    case.check_gradients()


def test_one_sharded_unit_across_two_stages_of_a_rank(world):
    mesh = world.mesh(pp=2, dp=2)
    case = Case(world, ScheduleZBVZeroBubble, tied_blocks(4), group=mesh.get_group("pp"))
    fully_shard(list(case.schedule.module.children()), mesh=mesh["dp"])
    assert data_parallel_step(world, case, mesh) == ["all_gather", "reduce_scatter"]
    case.check_gradients()


def test_a_tied_weight_sharded_on_one_rank_only(world):
    layers, mesh = tied_blocks(2), world.mesh(pp=2, dp=2)
    case = Case(world, Schedule1F1B, layers, group=mesh.get_group("pp"))
    if case.is_last:
        fully_shard(layers[1], mesh=mesh["dp"])
        with pytest.raises(ValueError, match=r"'0\.linear\.weight' differ.*all of them or none"):
            case.schedule.eval()
    else:
        case.schedule._tied.align()


@whole_and_split
def test_ddp_stages_reduce_once_a_step(world, kind):
    layers, mesh = blocks(4), world.mesh(pp=2, dp=2)
    layers[1].unused = nn.Parameter(torch.ones(2))

    def replicate(part):
        return DistributedDataParallel(nn.Sequential(*part), process_group=mesh.get_group("dp"))

    case = Case(world, kind, layers, group=mesh.get_group("pp"), prepare=replicate)
    for _ in range(2):
        assert data_parallel_step(world, case, mesh) == ["all_reduce"] * len(case.stages)
    for stage in case.stages:
        for layer in stage.submod.module:
            assert_same_gradients(case.reference[layers.index(layer)], layer)


@whole_and_split
@pytest.mark.parametrize("sharded", [False, True])
def test_dtensor_activations_with_uneven_shards(world, kind, sharded):
    mesh = world.mesh(pp=2, dp=1, tp=2)
    layers = [nn.Linear(*shape) for shape in [(WIDTH, 5), (5, 1), (1, 3), (3, WIDTH)]]

    def parallelize(part):
        for layer in part:
            style = ColwiseParallel(output_layouts=Shard(1), use_local_output=False)
            parallelize_module(layer, mesh["tp"], style)
            if sharded:
                fully_shard(layer, mesh=mesh["dp"])
        return part

    def loss_fn(output, target):
        return mse_loss(output.full_tensor() if hasattr(output, "full_tensor") else output, target)

    case = Case(world, kind, layers, 3, loss_fn, group=mesh.get_group("pp"), prepare=parallelize)
    case.check_step(*data(world))


def test_a_stage_without_parameters_is_told_its_mesh(world):
    mesh = world.mesh(pp=2, tp=2)
    x, _ = data(world)
    sharded = distribute_tensor(x, mesh["tp"], [Shard(1)])

    def run(**options):
        index, group = mesh.get_local_rank("pp"), mesh.get_group("pp")
        stage = PipelineStage(nn.Tanh(), index, 2, world.device, group, **options)
        return Schedule1F1B(stage, 1).eval(sharded)

    output = run(mesh=mesh)
    if mesh.get_local_rank("pp"):
        assert output.placements == (Shard(1),)
        torch.testing.assert_close(output.full_tensor(), x.tanh().tanh())
        with pytest.raises(ValueError, match=r"axes \('tp',\).*mesh="):
            run()
    else:
        run()
