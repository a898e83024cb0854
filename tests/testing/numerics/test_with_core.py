"""The checks on this package's own parallelisms."""

import copy

import pytest
import torch
from torch import nn

import hyper_parallel as hp
from hyper_parallel.testing import Divergence, assert_parity, assert_replicated, compare_activations
from tests.testing.numerics.helpers import (
    Block,
    backward,
    mlp,
    own_rows,
    split_by_dims,
    transformer,
)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_fully_shard_over_tensor_parallelism_with_swapped_optimizers(world, dtype):
    mesh = world.mesh(dp=2, tp=2)
    reference, model = transformer(world.device)
    hp.parallelize_module(
        model, mesh["tp"], {"*.up": hp.ColwiseParallel(), "*.down": hp.RowwiseParallel()}
    )
    for module in (*model, model):
        hp.fully_shard(
            module, mesh=mesh["dp"], mp_policy=hp.MixedPrecisionPolicy(dtype, torch.float32)
        )
    matrices, rest = split_by_dims(reference)
    plain = [torch.optim.Muon(matrices), torch.optim.AdamW(rest)]
    matrices, rest = split_by_dims(model)
    config = hp.SwapOptimizerConfig(swap_times=2, min_numel=0)
    swapped = hp.ChainedOptimizer(
        [hp.swap_optimizer(leaf, config) for leaf in (hp.Muon(matrices), torch.optim.AdamW(rest))]
    )
    batch = torch.randn(6, 5, 16, device=world.device)
    with compare_activations(reference, model):
        backward(reference, batch)
        backward(model, batch.chunk(2)[world.rank // 2])
    for optimizer in (*plain, swapped):
        optimizer.step()
    assert_parity(reference, model, optimizers=(plain, swapped))
    assert_replicated(model[0].norm)
    if world.rank == 2:
        model[1].up.weight.grad.to_local().mul_(3)
    with pytest.raises(Divergence, match=r"^divergence: 1\.up\.weight: on rank 2, the gradient"):
        assert_parity(reference, model)


@pytest.mark.ranks(3)
def test_fully_shard_with_empty_shards(world):
    reference, model = mlp(world.device, (5, 7, 2, 1))
    hp.fully_shard(model, mesh=world.mesh(dp=3))
    model.set_gradient_divide_factor(1)
    batch = torch.randn(6, 5, device=world.device)
    backward(reference, batch)
    backward(model, own_rows(world, batch))
    with pytest.raises(Divergence, match=r"0\.weight: on ranks 0-2.* 3.00 times.*not averaged"):
        assert_parity(reference, model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("schedule", ["ScheduleInterleaved1F1B", "ScheduleInterleavedZeroBubble"])
def test_two_stages_on_each_rank(world, schedule):
    reference = nn.Sequential(*(Block(8) for _ in range(4))).to(world.device)
    model = copy.deepcopy(reference)
    runs = hp.split_layers(model, 4)
    stages = [hp.PipelineStage(runs[index], index, 4) for index in (world.rank, world.rank + 2)]
    pipeline = getattr(hp, schedule)(stages, 2, lambda output, _: output.square().mean())
    batch = torch.randn(4, 3, 8, device=world.device)
    with compare_activations(reference, stages):
        backward(reference, batch)
        pipeline.step(target=batch) if world.rank else pipeline.step(batch)
    assert_parity(reference, stages)
    assert_parity(reference, runs[world.rank :: 2])
    model[3].v.bias.data += 1
    with pytest.raises(Divergence, match=r"^divergence: 3\.v\.bias: on rank 1,"):
        assert_parity(reference, stages)
