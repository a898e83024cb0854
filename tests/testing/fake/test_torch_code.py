"""Code that nobody here wrote runs unchanged, with no finding, and matches one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from transformers import LlamaForCausalLM


def on_ranks(*sizes):
    """Run with and without `sanitize`."""
    marks = {"plain": {}, "sanitize": {"sanitize": True}}
    cases = [pytest.param(name, marks=pytest.mark.ranks(*sizes, **m)) for name, m in marks.items()]
    return pytest.mark.parametrize("checks", cases)


def twins(world, depth=3):
    layers = [nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6)) for _ in range(depth)]
    model = nn.Sequential(*layers).to(world.device)
    return copy.deepcopy(model), model


def batch(world, step=0):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(world.size, 2, 6, generator=generator).to(world.device)


def loss(model, inputs):
    return model(inputs).square().mean()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same(reference, model, **tolerances):
    for expected, actual in zip(reference.parameters(), model.parameters(), strict=True):
        assert_close(whole(actual), expected, **tolerances)
        assert_close(whole(actual.grad), expected.grad, **tolerances)


def train_both(world, reference, model, optimizer=None, own=None, steps=3):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    plain = torch.optim.SGD(reference.parameters(), 0.1, momentum=0.9)
    for step in range(steps):
        inputs = batch(world, step)
        for each, data in (
            (reference, inputs),
            (model, inputs[world.rank if own is None else own]),
        ):
            each.zero_grad()
            loss(each, data).backward()
        plain.step()
        optimizer.step()
    assert_same(reference, model)


@on_ranks(1, 3)
@pytest.mark.parametrize(
    "options",
    [
        {"bucket_cap_mb": 1e-4},
        {"gradient_as_bucket_view": True, "static_graph": True},
        {"find_unused_parameters": True},
    ],
    ids=["buckets", "static", "unused"],
)
def test_ddp(world, checks, options):
    reference, model = twins(world)
    train_both(world, reference, DDP(model, **options))


@on_ranks(3)
def test_ddp_no_sync(world, checks):
    reference, model = twins(world)
    model = DDP(model)
    with model.no_sync():
        loss(model, batch(world, 0)[world.rank]).backward()
    loss(model, batch(world, 1)[world.rank]).backward()
    (loss(reference, batch(world, 0)) + loss(reference, batch(world, 1))).backward()
    assert_same(reference, model)


@on_ranks(3)
@pytest.mark.parametrize("hook", ["plain", "fp16", "power"])
def test_ddp_hooks(world, checks, hook):
    reference, model = twins(world)
    model = DDP(model)
    if hook == "power":  # At full rank its projection loses nothing.
        state = powerSGD_hook.PowerSGDState(None, 6, start_powerSGD_iter=2, min_compression_rate=0)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    else:
        hooks = {"plain": default_hooks.allreduce_hook, "fp16": default_hooks.fp16_compress_hook}
        model.register_comm_hook(None, hooks[hook])
    for step in range(3):
        for each, data in (
            (reference, batch(world, step)),
            (model, batch(world, step)[world.rank]),
        ):
            each.zero_grad()
            loss(each, data).backward()
    assert_same(reference, model, **({} if hook == "plain" else {"rtol": 2e-3, "atol": 1e-4}))


@on_ranks(3)
@pytest.mark.parametrize("by_all_ranks", [True, False])
def test_ddp_join(world, checks, by_all_ranks):
    reference, model = twins(world)
    model = DDP(model)
    optimizer, plain = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference))
    with Join([model], divide_by_initial_world_size=by_all_ranks):
        for step in range(world.rank + 1):
            optimizer.zero_grad()
            loss(model, batch(world, step)[world.rank]).backward()
            optimizer.step()
    for step in range(world.size):
        plain.zero_grad()
        divisor = world.size if by_all_ranks else world.size - step
        (sum(loss(reference, own) for own in batch(world, step)[step:]) / divisor).backward()
        plain.step()
    assert_close(list(model.parameters()), list(reference.parameters()))


@on_ranks(3)
@pytest.mark.parametrize("bucket_view", [False, True])
def test_zero_redundancy_optimizer(world, checks, bucket_view):
    reference, model = twins(world)
    model = DDP(model)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(),
        torch.optim.SGD,
        parameters_as_bucket_view=bucket_view,
        lr=0.1,
        momentum=0.9,
    )
    train_both(world, reference, model, optimizer)
    optimizer.consolidate_state_dict()


@on_ranks(4)
def test_dtensor_redistributes_uneven_shards(world, checks):
    mesh, full = world.mesh(a=2, b=2), torch.randn(5, 3, device=world.device)
    tensor = distribute_tensor(full, mesh, [Shard(0), Shard(1)])
    for placements in ([Shard(1), Shard(0)], [Replicate(), Shard(0)], [Shard(0), Shard(0)]):
        tensor = tensor.redistribute(mesh, placements)
        assert_close(tensor.full_tensor(), full)
    assert_close((tensor.T @ tensor).full_tensor(), full.T @ full)


def make_tensor_parallel(model, mesh):
    for block in model:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh, plan)


@on_ranks(3)
def test_tensor_parallel(world, checks):
    reference, model = twins(world)
    make_tensor_parallel(model, world.mesh(tp=-1))
    train_both(world, reference, model, own=slice(None))


@on_ranks(4)
@pytest.mark.parametrize("axes", [{"shard": 4}, {"replicate": 2, "shard": 2}], ids=["fsdp", "hsdp"])
def test_fully_shard(world, checks, axes):
    reference, model = twins(world)
    mesh = world.mesh(**axes)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    train_both(world, reference, model)


@on_ranks(2)
def test_hugging_face_llama_under_fsdp(world, checks):
    config = transformers.LlamaConfig(
        vocab_size=31,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = LlamaForCausalLM(config).to(world.device)
    reference, mesh = copy.deepcopy(model), world.mesh(dp=-1)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (reference, model)]
    for tokens in torch.randint(31, (2, world.size, 5), device=world.device):
        inputs = (tokens, tokens[world.rank, None])
        for each, own, optimizer in zip((reference, model), inputs, optimizers, strict=True):
            optimizer.zero_grad()
            each(input_ids=own, labels=own).loss.backward()
            optimizer.step()
    assert_same(reference, model)


@on_ranks(2, 4)
@pytest.mark.parametrize(
    "name",
    [
        "GPipe",
        "1F1B",
        "LoopedBFS",
        "Interleaved1F1B",
        "InterleavedZeroBubble",
        "ZBVZeroBubble",
        "DualPipeV",
    ],
)
def test_pipeline_schedules(world, checks, name):
    single = name in ("GPipe", "1F1B")
    depth = world.size * (1 if single else 2)
    reference, model = twins(world, depth)
    second = depth - 1 - world.rank if "V" in name else world.rank + world.size
    own = [world.rank] if single else [world.rank, second]
    stages = [pipelining.PipelineStage(model[i], i, depth, world.device) for i in own]
    schedule = getattr(pipelining, f"Schedule{name}")
    schedule = schedule(stages[0] if single else stages, 8, nn.functional.mse_loss)
    inputs, target = torch.randn(2, 16, 6, device=world.device)
    schedule.step(*([inputs] if 0 in own else []), target=target if depth - 1 in own else None)
    nn.functional.mse_loss(reference(inputs), target).backward()
    for index in own:
        assert_same(reference[index], model[index])


@on_ranks(4)
@pytest.mark.parametrize("in_background", [False, True])
def test_distributed_checkpoint(world, checks, in_background):
    full = torch.randn(7, 5, device=world.device)
    state = {"weight": distribute_tensor(full, world.mesh(a=4), [Shard(0)]), "step": 3}
    if in_background:
        group = dist.new_group(backend="gloo")
        saving = dcp.async_save(state, checkpoint_id=world.tmp_path, process_group=group)
        dist.barrier()
        saving.result()
    else:
        dcp.save(state, checkpoint_id=world.tmp_path)
    empty = distribute_tensor(torch.zeros_like(full), world.mesh(a=2, b=2), [Shard(1), Shard(0)])
    loaded = {"weight": empty, "step": 0}
    dcp.load(loaded, checkpoint_id=world.tmp_path)
    assert_close(loaded["weight"].full_tensor(), full)
    assert loaded["step"] == 3


@on_ranks(2)
def test_compiled_collectives(world, checks):
    @torch.compile(backend="aot_eager")
    def step(tensor):
        tensor = tensor * 2
        dist.all_reduce(tensor)
        return tensor + 1

    assert step(torch.full((3,), world.rank + 1.0, device=world.device)).tolist() == [7, 7, 7]
