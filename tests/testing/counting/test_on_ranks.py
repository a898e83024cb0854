"""What parallel wrappers communicate, on real ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp as torch_fsdp
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

import hyper_parallel
from hyper_parallel.testing import CommMode

pytestmark = pytest.mark.ranks(2)


def layers(world):
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))
    return nn.Sequential(*blocks).to(world.device)


def test_ddp_reducer(world):
    model = DistributedDataParallel(layers(world))
    loss = model(torch.ones(2, 4, device=world.device)).sum()
    with CommMode(model) as comm:
        loss.backward()
    comm.where(phase="backward", module="module.0").assert_counts(all_reduce=1)
    comm.assert_bytes(all_reduce=3 * 20 * 4)


@pytest.mark.parametrize("library", [torch_fsdp, hyper_parallel], ids=["torch", "ours"])
def test_fsdp_calls_belong_to_the_module_whose_parameters_move(world, library):
    model, mesh = layers(world), world.mesh(dp=2)
    for module in (*model, model):
        library.fully_shard(module, mesh=mesh)
    ours, theirs = CommMode(model), CommDebugMode()
    for mode in (ours, theirs):
        with mode:
            model(torch.ones(2, 4, device=world.device)).sum().backward()
    assert ours.get_comm_counts() == theirs.get_comm_counts()
    for name in "012":
        ours.where(module=name, phase="forward").assert_counts(all_gather=1)
        ours.where(module=name, phase="backward").assert_counts(all_gather=1, reduce_scatter=1)
    assert {record.module for record in ours.records} == {"0", "1", "2"}


def test_pipeline_sends_and_receives(world):
    stage = PipelineStage(layers(world), world.rank, 2, world.device)
    schedule = ScheduleGPipe(stage, 3, loss_fn=nn.functional.mse_loss)
    batch = torch.ones(6, 4, device=world.device)
    for _ in range(2):  # The first step also exchanges shapes.
        with CommMode() as comm:
            schedule.step(batch) if world.rank == 0 else schedule.step(target=batch)
    comm.assert_counts(send=3, recv=3)
    comm.assert_bytes(send=96, recv=96)
    assert {record.peer for record in comm.records} == {1 - world.rank}


def test_an_object_collective_is_two_calls(world):
    with CommMode() as comm:
        dist.all_gather_object([None, None], world.rank)
    comm.assert_counts(all_gather=2)


@pytest.mark.ranks(2)
def test_a_model_sharded_inside_the_mode(world):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(world.device)
    mesh = world.mesh(dp=2)
    with CommMode(model) as comm:
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        model(torch.ones(3, 4, device=world.device)).sum().backward()
    assert [record.module for record in comm.where(kind="reduce_scatter").records] == ["1", "0"]


class Reenter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, then):
        ctx.then = then
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.then()
        return gradient, None


def backward_on_autograds_thread(loss, depth=61):
    """As on an accelerator. On a CPU, autograd takes a new thread for a backward nested so deep."""
    if depth:
        inner = functools.partial(backward_on_autograds_thread, loss, depth - 1)
        loss = Reenter.apply(torch.ones((), requires_grad=True), inner)
    loss.backward()


@pytest.mark.ranks(2, isolate=True, sanitize=True)
def test_a_call_on_autograds_thread_is_traced_to_the_backward_call(world):
    weight = torch.zeros(2, device=world.device, requires_grad=True)
    weight.register_hook(dist.all_reduce)
    with CommMode() as comm:
        backward_on_autograds_thread(weight.exp().sum())
    assert [record.site.function for record in comm.records] == ["backward_on_autograds_thread"]
    assert weight.grad.tolist() == [2, 2]
