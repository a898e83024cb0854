import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp as torch_fsdp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.testing import assert_close

from hyper_parallel import (
    CPUOffloadPolicy,
    DTensor,
    OffloadPolicy,
    full_state_dict,
    fully_shard,
    load_full_state_dict,
)
from hyper_parallel.testing import CommMode
from tests.core.fully_shard.helpers import WIDTH, Net, Twins, batch, shard_blocks


def save(twins, path):
    model, optimizer = get_state_dict(twins.model, twins.optimizers[1])
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=path)


def restarted(trained, mesh, **options):
    """Twins whose reference goes on from `trained`'s, and whose model has forgotten everything."""
    twins = Twins(trained.world, Net(1), data_parallel=mesh).shard(mesh=mesh, **options)
    twins.step()
    twins.reference, twins.optimizers[0] = copy.deepcopy((trained.reference, trained.optimizers[0]))
    return twins


def load(twins, path, group=None):
    model, optimizer = get_state_dict(twins.model, twins.optimizers[1])
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=path, process_group=group)
    set_state_dict(
        twins.model, twins.optimizers[1], model_state_dict=model, optim_state_dict=optimizer
    )


@pytest.mark.ranks(4)
def test_saved_on_four_ranks_and_resumed_on_two_and_three(world):
    trained = Twins(world, Net(1)).shard(mesh=world.mesh(dp=4))
    trained.train(steps=1)
    save(trained, world.tmp_path)
    for size in (2, 3):
        mesh = DeviceMesh(world.device.type, list(range(size)))
        state = torch.get_rng_state()
        if world.rank < size:
            twins = restarted(trained, mesh)
            load(twins, world.tmp_path, mesh.get_group())
            twins.train(steps=1)
        torch.set_rng_state(state)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("to_torch", [True, False])
def test_checkpoints_go_to_and_from_torchs_fsdp2(world, to_torch):
    mesh = world.mesh(dp=3)
    writer, reader = [torch_fsdp.fully_shard, fully_shard][:: -1 if to_torch else 1]
    trained = Twins(world, Net(1)).shard(shard=writer, mesh=mesh)
    trained.train(steps=1)
    save(trained, world.tmp_path)
    twins = restarted(trained, mesh, shard=reader)
    load(twins, world.tmp_path)
    twins.train(steps=1)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("rank0_only", [False, True])
def test_torchs_full_state_dict_option_gives_and_takes_whole_tensors(world, rank0_only):
    mesh = world.mesh(dp=3)
    trained = Twins(world, Net(1)).shard(mesh=mesh)
    trained.train(steps=1)
    options = StateDictOptions(
        full_state_dict=True, cpu_offload=rank0_only, broadcast_from_rank0=rank0_only
    )
    model, optimizer = get_state_dict(trained.model, trained.optimizers[1], options=options)
    if rank0_only and world.rank > 0:
        assert model == optimizer == {}
    else:
        expected = get_state_dict(trained.reference, trained.optimizers[0])
        assert type(model["head.weight"]) is torch.Tensor
        assert_close(
            (model, optimizer["state"]), (expected[0], expected[1]["state"]), check_device=False
        )
    twins = restarted(trained, mesh)
    options.cpu_offload = False
    set_model_state_dict(twins.model, model, options=options)
    set_optimizer_state_dict(twins.model, twins.optimizers[1], optimizer, options=options)
    twins.train(steps=1)


TENSOR_PARALLEL_ONLY = """
import sys, torch
from hyper_parallel import ColwiseParallel, parallelize_module
from hyper_parallel.testing import run_ranks

assert "torch.distributed.checkpoint.state_dict" not in sys.modules
from torch.distributed.checkpoint import state_dict as torchs

def out_and_in(world):
    model, other = torch.nn.Linear(2, 3), torch.nn.Linear(2, 3).state_dict()
    parallelize_module(model, world.mesh(tp=2), ColwiseParallel())
    options = torchs.StateDictOptions(full_state_dict=True)
    torchs.set_model_state_dict(model, dict(other), options=options)
    found = torchs.get_model_state_dict(model, options=options)
    assert type(found["weight"]) is torch.Tensor
    torch.testing.assert_close(found, other)
    assert "hyper_parallel.core.fully_shard" not in sys.modules

run_ranks(out_and_in, 2)
"""


def test_that_option_in_a_program_that_never_imports_fully_shard():
    subprocess.run([sys.executable, "-c", TENSOR_PARALLEL_ONLY], check=True)


def tied_net():
    model = Net(1)
    model.blocks[0].norm = nn.BatchNorm1d(WIDTH)
    model.other_head = nn.Linear(WIDTH, 2)
    model.other_head.weight = model.head.weight
    return model


@pytest.mark.ranks(1, 3)
def test_whole_weights_go_out_and_in(world):
    twins = Twins(world, tied_net()).shard()
    twins.model(batch(world))  # Leaves the root gathered.
    assert isinstance(twins.model.head.state_dict()["weight"], DTensor)
    state = full_state_dict(twins.model)
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert state["head.weight"] is state["other_head.weight"]
    assert_close(state, twins.reference.state_dict(), check_device=False)
    state["head.bias"].zero_()
    twins.train(steps=1)

    for load_whole in (load_full_state_dict, nn.Module.load_state_dict):
        state = tied_net().state_dict()
        twins.reference.load_state_dict(state)
        twins.model(batch(world))
        with CommMode() as comm:
            load_whole(twins.model, state)
        comm.assert_counts()
        twins.train(steps=1)


@pytest.mark.ranks(2)
def test_a_refused_load_changes_nothing(world):
    twins = Twins(world).shard()
    state = Net().state_dict()
    state["head.weight"] = state["head.weight"][:1]
    state["extra"] = state.pop("head.bias")
    message = r"'head.bias' is missing; 'extra' is unexpected; 'head.weight' must have shape \[2, 5"
    with pytest.raises(RuntimeError, match=message):
        load_full_state_dict(twins.model, state)
    result = load_full_state_dict(twins.model, {"extra": state["extra"]}, strict=False)
    assert result.unexpected_keys == ["extra"]
    twins.train(steps=1)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("policy", [OffloadPolicy(), CPUOffloadPolicy()])
@pytest.mark.parametrize("route", ["initialise", "load"])
def test_meta_device_initialisation(world, route, policy):
    twins = Twins(world, tied_net())
    with torch.device("meta"):
        twins.model = model = tied_net()
    shard_blocks(model, offload_policy=policy)
    with pytest.raises(RuntimeError, match=r"'head\.weight' is still on the meta device"):
        model(batch(world))
    with pytest.raises(RuntimeError, match="meta device"):
        full_state_dict(model)
    if route == "initialise":
        model.to_empty(device=world.device)
        for net in (twins.reference, model):
            torch.manual_seed(3)
            for module in net.modules():
                getattr(module, "reset_parameters", lambda: None)()
        if world.device.type != "cpu":  # Only the CPU's generator is the same under any sharding.
            twins.reference.load_state_dict(full_state_dict(model))
    else:
        load_full_state_dict(model, twins.reference.state_dict())
    assert model.other_head.weight is model.head.weight
    assert model.blocks[0].up.weight.to_local().is_pinned() == isinstance(policy, CPUOffloadPolicy)
    twins.train()
