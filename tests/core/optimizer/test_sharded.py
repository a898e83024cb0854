"""The swap optimizer on DTensor parameters, and through distributed checkpoint."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.distributed.tensor as torch_dtensor
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import AdamW

import hyper_parallel as hp
from hyper_parallel.testing import CommMode, run_ranks
from tests.core.optimizer.helpers import (
    MATRICES,
    assert_same,
    assert_train_alike,
    make_params,
    params_of,
    set_grads,
    sharded_params,
    swapped,
    train,
)

SHAPES = [(37, 11), (2, 300), (101, 43), (5,)]
LIBRARIES = pytest.mark.parametrize("library", [hp, torch_dtensor], ids=["ours", "torch's"])


@pytest.mark.ranks(3)
@LIBRARIES
@pytest.mark.parametrize("arguments", [{"amsgrad": True}, {"fused": True}], ids=str)
def test_adam_is_bit_identical_and_silent(world, library, arguments):
    mesh, placements = world.mesh(dp=-1), [[library.Shard(0)]] * 2 + [[library.Replicate()]]
    plain, inner = (
        AdamW(sharded_params(mesh, placements, SHAPES, library), **arguments) for _ in range(2)
    )
    train(plain, inner, steps=[0], skip={1})
    swap = swapped(inner, min_numel=0)
    train(plain, swap, steps=[1])
    swap.load_state_dict(swap.state_dict())
    plain.step()
    with CommMode() as comm:
        swap.step()
    comm.assert_counts()
    assert_same(plain, swap)
    state = swap.state[params_of(swap)[0]]["exp_avg"]
    assert isinstance(state, library.DTensor)
    assert state.to_local().is_pinned()


@pytest.mark.ranks(2)
@LIBRARIES
def test_torchs_muon_is_bit_identical(world, library):
    mesh, placements = world.mesh(dp=-1), [[library.Shard(0)]]
    plain, inner = (
        torch.optim.Muon(sharded_params(mesh, placements, [(12, 8)] * 2, library), ns_steps=1)
        for _ in range(2)
    )
    swap = swapped(inner)
    assert_train_alike(plain, swap, steps=range(2))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [AdamW, hp.Muon])
def test_partial_gradients_are_summed_first(world, kind):
    mesh, whole = world.mesh(tp=-1), kind(make_params(MATRICES, device=world.device))
    swap = swapped(kind(sharded_params(mesh, [[hp.Replicate()]], MATRICES)))
    set_grads(whole, 0)
    for param, reference in zip(params_of(swap), params_of(whole), strict=True):
        term = reference.grad * (-1, 2)[world.rank]
        param.grad = hp.DTensor.from_local(term, mesh, [hp.Partial()])
    whole.step()
    swap.step()
    assert_same(whole, swap)


@pytest.mark.ranks(2)
def test_whole_tensors_are_not_loaded_as_shards(world):
    whole = AdamW(make_params(SHAPES, device=world.device))
    train(whole, steps=[0])
    swap = swapped(AdamW(sharded_params(world.mesh(dp=-1), [[hp.Shard(0)]], SHAPES)))
    with pytest.raises(ValueError, match=r"on a mesh of shape \[2\]"):
        swap.load_state_dict(whole.state_dict())


def muon_and_adam(params, wrap=lambda leaf: leaf):
    leaves = [hp.Muon(params[:2], lr=0.1), AdamW(params[2:], lr=0.1)]
    return hp.ChainedOptimizer(map(wrap, leaves))


def train_from_checkpoint(world, directory, swap_times, steps):
    params = sharded_params(world.mesh(dp=-1), [[hp.Shard(0)]], SHAPES)
    model = nn.ParameterList(params)
    optimizer = muon_and_adam(params, lambda leaf: swapped(leaf, swap_times=swap_times))

    def checkpoint():
        return {"model": model.state_dict(), "state": get_optimizer_state_dict(model, optimizer)}

    if steps[0]:
        loaded = checkpoint()
        dcp.load(loaded, checkpoint_id=directory / str(steps[0]))
        set_optimizer_state_dict(model, optimizer, loaded["state"])
    train(optimizer, steps=steps)
    dcp.save(checkpoint(), checkpoint_id=directory / str(steps[-1] + 1))

    whole = muon_and_adam(make_params(SHAPES, device=world.device))
    train(whole, steps=range(steps[-1] + 1))
    assert_same(whole, optimizer)
    return [state["step"].item() for state in optimizer.optimizers[1].state.values()]


def test_resuming_on_another_world_size_is_bit_identical(tmp_path):
    run_ranks(train_from_checkpoint, 3, tmp_path, 4, [0, 1])
    assert run_ranks(train_from_checkpoint, 2, tmp_path, 7, [2, 3]) == [[4, 4]] * 2


@pytest.mark.ranks(2, sanitize=True)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("policy", [hp.OffloadPolicy(), hp.CPUOffloadPolicy()], ids=["", "offload"])
def test_fully_shard_skips_a_step_that_overflows_on_one_rank(world, policy, fused):
    def trained(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(9, 41), nn.Linear(41, 1)).to(world.device)
        hp.fully_shard(model, mesh=world.mesh(dp=-1), offload_policy=policy)
        optimizer = wrap(AdamW(model.parameters(), fused=fused))
        scaler = torch.amp.GradScaler(world.device.type, init_scale=4.0)
        for step in range(3):
            batch = torch.randn(world.size, 3, 9, device=world.device)[world.rank]
            scaler.scale(model(batch).square().mean()).backward()
            if (step, world.rank) == (1, 1):
                model[0].weight.grad.to_local()[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return optimizer

    swap = trained(swapped)
    assert_same(trained(lambda optimizer: optimizer), swap)
    assert [state["step"] for state in swap.state.values()] == [2] * 4
