"""A tied weight's optimizer state loads under another layout."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as sd

import hyper_parallel as hp
from hyper_parallel.core.pipeline import under_every_name
from tests.core.pipeline.helpers import Case, data, tied_blocks

FLAT = sd.StateDictOptions(flatten_optimizer_state_dict=True)
TOGETHER, APART = hp.ScheduleZBVZeroBubble, hp.Schedule1F1B


def with_adam(model):
    return model, torch.optim.Adam(model.parameters())


def save_a_step(world, case):
    model, optimizer = with_adam(case.schedule.module)
    case.check_step(*data(world))
    optimizer.step()
    dcp.save(
        sd.get_optimizer_state_dict(model, optimizer, options=FLAT), checkpoint_id=world.tmp_path
    )


def check_loading(world, reference, model):
    model, optimizer = with_adam(model)
    state = sd.get_optimizer_state_dict(model, optimizer, options=FLAT)
    dcp.load(state, checkpoint_id=world.tmp_path)
    sd.set_optimizer_state_dict(model, optimizer, state, options=FLAT)
    for name, weight in model.named_parameters():
        expected = reference.get_parameter(name).grad / 10
        torch.testing.assert_close(optimizer.state[weight]["exp_avg"], expected)


@pytest.mark.parametrize("users", [(), (2,)], ids=["two uses", "three"])
@pytest.mark.parametrize(("saving", "loading"), [(TOGETHER, APART), (APART, TOGETHER)])
@pytest.mark.ranks(2)
def test_ends_that_part_or_meet(world, saving, loading, users):
    case = Case(world, saving, tied_blocks(4, *users))
    save_a_step(world, case)
    check_loading(
        world, case.reference, Case(world, loading, tied_blocks(4, *users)).schedule.module
    )
    check_loading(world, case.reference, nn.Sequential(*tied_blocks(4, *users)).to(world.device))


@pytest.mark.parametrize("dims", [(0, 0), (0, 1)], ids=["alike", "differently"])
@pytest.mark.ranks(4)
def test_copies_that_are_sharded(world, dims):
    mesh = world.mesh(pp=2, dp=2)
    dim = dims[mesh.get_local_rank("pp")]

    def placement(weight):
        return hp.Shard(dim % weight.ndim)

    def shard(part):
        return [hp.fully_shard(p, mesh=mesh["dp"], shard_placement_fn=placement) for p in part]

    case = Case(world, APART, tied_blocks(4), group=mesh.get_group("pp"), prepare=shard)
    save_a_step(world, case)
    check_loading(world, case.reference, nn.Sequential(*tied_blocks(4)).to(world.device))


def test_every_name_serves_a_split_made_by_hand():
    model, optimizer = with_adam(nn.Sequential(*tied_blocks(4)))
    state = under_every_name(model, sd.get_optimizer_state_dict(model, optimizer, options=FLAT))
    needed = sd.get_optimizer_state_dict(*with_adam(model[3:]), options=FLAT)
    assert needed.keys() <= state.keys()
    assert state["state.3.linear.weight.exp_avg"] is state["state.0.linear.weight.exp_avg"]
