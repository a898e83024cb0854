"""Whole training loops, with torch's checkpoint helpers, on each way of sharding a model."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.distributed.fsdp as torch_fsdp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import AdamW

import hyper_parallel as hp
from tests.core.optimizer.helpers import assert_identical, swapped


def tensor_parallel(model, mesh):
    plan = {"0": hp.ColwiseParallel(), "2": hp.RowwiseParallel()}
    return hp.parallelize_module(model, mesh, plan)


def both(model, world):
    mesh = world.mesh(dp=1, tp=-1)
    return hp.fully_shard(tensor_parallel(model, mesh["tp"]), mesh=mesh["dp"])


SHARDINGS = {
    "plain": lambda model, world: model,
    "fully_shard": lambda model, world: hp.fully_shard(model, mesh=world.mesh(dp=-1)),
    "tensor parallel": lambda model, world: tensor_parallel(model, world.mesh(tp=-1)),
    "both": both,
    "torch's": lambda model, world: torch_fsdp.fully_shard(model, mesh=world.mesh(dp=-1)),
}
OPTIONS = {
    "sharded": {},
    "flat": {"flatten_optimizer_state_dict": True},
    "whole": {"full_state_dict": True},
    "broadcast": {"full_state_dict": True, "cpu_offload": True, "broadcast_from_rank0": True},
}


class Trainer:
    def __init__(self, world, sharding, wrap):
        torch.manual_seed(0)
        layers = nn.Linear(9, 42), nn.Tanh(), nn.Linear(42, 5)
        self.model = SHARDINGS[sharding](nn.Sequential(*layers).to(world.device), world)
        first, *others = self.model.parameters()
        self.optimizer = hp.ChainedOptimizer([wrap(hp.Muon([first])), wrap(AdamW(others))])
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 1 / (n + 1))
        self.batch = torch.randn(4, 9, device=world.device)

    def step(self):
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()


def check_resuming(world, sharding, options, wrap):
    plain, first, resumed = (Trainer(world, sharding, w) for w in (lambda o: o, swapped, wrap))
    for trainer in (plain, first):
        trainer.step()
    options = StateDictOptions(**OPTIONS[options])
    saved = get_optimizer_state_dict(first.model, first.optimizer, options=options)
    if not options.full_state_dict:
        dcp.save(saved, checkpoint_id=world.tmp_path)
        saved = get_optimizer_state_dict(resumed.model, resumed.optimizer, options=options)
        dcp.load(saved, checkpoint_id=world.tmp_path)
    set_optimizer_state_dict(resumed.model, resumed.optimizer, saved, options=options)
    resumed.model.load_state_dict(first.model.state_dict())
    resumed.scheduler.load_state_dict(copy.deepcopy(first.scheduler.state_dict()))
    for trainer in (plain, resumed):
        trainer.step()
    assert_identical(resumed.model.state_dict(), plain.model.state_dict())
    assert_identical(*(t.optimizer.state_dict()["state"] for t in (resumed, plain)))
    assert resumed.scheduler.get_last_lr() == plain.scheduler.get_last_lr()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_resuming_through_torchs_helpers(world, sharding, options):
    check_resuming(world, sharding, options, lambda leaf: swapped(leaf, swap_times=2))


@pytest.mark.ranks(2, sanitize=True)
@pytest.mark.parametrize("sharding", ["fully_shard", "torch's"])
def test_resuming_in_plain_optimizers_is_no_race(world, sharding):
    check_resuming(world, sharding, "sharded", lambda leaf: leaf)
