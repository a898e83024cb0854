import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed import fsdp as torch_fsdp
from torch.distributed import tensor as torch_dtensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from hyper_parallel.core import dtensor as our_dtensor
from hyper_parallel.testing import CommMode, assert_parity
from tests.testing.numerics.helpers import backward, diverges, mlp, own_rows, train, transformer

libraries = pytest.mark.parametrize("library", [torch_dtensor, our_dtensor], ids=["torch", "ours"])


def step(model, optimizer, batch):
    train(model, [optimizer], [batch])


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda t: t * 3, "is 3.00 times the reference\n"),
        (lambda t: t * 1.001, "is 1.001 times"),
        (lambda t: t * 0, "is all zeros"),
        (lambda t: t.roll(2, 0), "the shards are permuted"),
        (lambda t: t.T, r"has shape \[5, 6\], and the reference \[6, 5\]"),
        (lambda t: t.sqrt(), r"is NaN or infinite in \d+ of 30"),
        (torch.randn_like, "differs from the reference by"),
    ],
)
def test_diagnoses(change, text):
    reference = torch.randn(6, 5)
    with diverges(f"w: on rank 0, the value .*{text}.*Checked at test_parity.py:") as failure:
        assert_parity({"w": reference}, {"w": change(reference)})
    assert failure.value.kind == "divergence"
    assert str(pickle.loads(pickle.dumps(failure.value))) == str(failure.value)


def test_unusual_values():
    usual = [torch.tensor([-torch.inf, 1]), torch.randn(3, dtype=torch.cfloat), torch.ones(0, 2)]
    usual += [torch.eye(2).to_sparse(), torch.tensor([True, False])]
    assert_parity(usual, [tensor.clone() for tensor in usual])
    assert_parity(torch.zeros(2), torch.zeros(2), rtol=torch.inf)
    with diverges("tensor.*the reference has NaN"):
        assert_parity(*torch.full((2, 3), torch.nan))
    with diverges("tensor.*the reference is all zeros"):
        assert_parity(torch.zeros(2), torch.ones(2))
    with diverges("tensor.*differs"):
        assert_parity(torch.tensor([10**6, 1]), torch.tensor([10**6, 2]))
    with diverges("tensor.*differs"):
        assert_parity(torch.tensor([2**60, 1]), torch.tensor([2**60 + 1, 1]))


def test_the_first_wrong_parameter_leads():
    reference, model = mlp()
    for net in (reference, model):
        backward(net, torch.ones(2, 5))
    model[3].weight.grad *= 100
    model[2].bias.grad = None
    with diverges(r"2\.bias: on rank 0, the gradient is missing.*wrong too in: 3\.weight"):
        assert_parity(reference, model)


def test_names_see_through_wrappers_and_must_all_be_found():
    reference, model = mlp()
    model[2] = checkpoint_wrapper(model[2])
    assert_parity(reference, torch.compile(model, backend="eager"))
    assert_parity(reference, [model[:1], {"2": model[2], "3": model[3]}])
    with diverges(r"3\.weight: the reference has it, and no rank does"):
        assert_parity(reference, model[:3])
    with diverges(r"3\.weight: on rank 0, and not in the reference"):
        assert_parity(reference[:3], model)


def test_a_state_dict_has_values_and_buffers():
    reference = nn.BatchNorm1d(3)
    backward(reference, torch.randn(4, 3))
    state = copy.deepcopy(reference.state_dict())
    assert_parity(reference, state)
    state["running_var"] *= 2
    with diverges("running_var: on rank 0, the buffer is 2.00 times"):
        assert_parity(reference, state)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rtol": -1}, ValueError, "rtol must be zero or more"),
        ({"atol": float("nan")}, ValueError, "atol must be"),
        ({"optimizers": object()}, TypeError, "must be a pair"),
        ({"optimizers": (1, 2)}, TypeError, "expected an optimizer"),
        ({"model": {"a": 3}}, TypeError, "got int for 'a'"),
        ({"reference": nn.ReLU()}, ValueError, "no parameters"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        assert_parity(**{"reference": torch.ones(1), "model": torch.ones(1), **arguments})


@pytest.mark.ranks(1, 3)
def test_ddp_with_sharded_optimizer_state(world):
    reference, model = transformer(world.device)
    model = DistributedDataParallel(model)
    pair = (
        torch.optim.Adam(reference.parameters()),
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam),
    )
    for batch in torch.randn(2, 6, 5, 16, device=world.device):
        step(reference, pair[0], batch)
        step(model, pair[1], own_rows(world, batch))
    with CommMode() as comm:
        assert_parity(reference, model, optimizers=pair)
    comm.assert_counts()
    with diverges(r"0\.norm\.weight: the reference's optimizer steps it"):
        assert_parity(reference, model, optimizers=(pair[0], []))


@pytest.mark.ranks(3)
def test_one_replica_is_off(world):
    reference, model = transformer(world.device)
    for net in (reference, model):
        step(
            net,
            torch.optim.Adam(net.parameters()),
            torch.ones(2, 5, 16, device=world.device).cumsum(1).cumsum(2).sin(),
        )
    if world.rank == 2:
        model[0].k.bias.data += 1e-4  # Adam would explain this much, if all replicas had it.
    with diverges(r"0\.k\.bias: on rank 2, the value.*replicas 0 and 2 differ"):
        assert_parity(reference, model)


@libraries
@pytest.mark.ranks(4)
def test_dtensors(world, library):
    mesh = world.mesh(dp=2, tp=2)
    whole = torch.randn(3, 4, device=world.device)
    for placements in (
        [library.Shard(0), library.Shard(0)],
        [library.Replicate(), library.Shard(1)],
    ):
        tensor = library.distribute_tensor(whole.clone(), mesh, placements)
        assert_parity(whole, tensor)
        if world.rank == 2:
            tensor.to_local().add_(1)
        with diverges("tensor: on rank 2, the value differs"):
            assert_parity(whole, tensor)
    place = [library.Partial(), library.Shard(1)]
    pieces = whole.chunk(2, dim=1)
    assert_parity(2 * whole, library.DTensor.from_local(pieces[world.rank % 2], mesh, place))
    with diverges("tensor: on ranks 0-3.*2.00 times the reference, the size of the group"):
        assert_parity(whole, library.DTensor.from_local(pieces[world.rank % 2], mesh, place))
    with diverges("tensor.*one over the size of the group, 4"):
        assert_parity(8 * whole, library.DTensor.from_local(pieces[world.rank % 2], mesh, place))
    with diverges("tensor.*the shards are permuted"):
        assert_parity(
            2 * whole, library.DTensor.from_local(pieces[1 - world.rank % 2], mesh, place)
        )


@pytest.mark.ranks(4)
def test_torch_fsdp_over_tensor_parallelism(world):
    mesh = world.mesh(dp=2, tp=2)
    reference, model = mlp(world.device, (5, 8, 6, 3))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    torch_fsdp.fully_shard(model, mesh=mesh["dp"])
    pair = [torch.optim.AdamW(net.parameters(), foreach=False) for net in (reference, model)]
    batch = torch.randn(4, 5, device=world.device)
    step(reference, pair[0], batch)
    step(model, pair[1], batch.chunk(2)[world.rank // 2])
    with torch.no_grad():
        model(batch)  # This leaves the root's parameters gathered.
    assert_parity(reference, model, optimizers=pair)
    if world.rank == 1:
        pair[1].state[model[2].weight]["exp_avg"].to_local().neg_()
    with diverges(r"2\.weight: on rank 1, the optimizer's exp_avg differs"):
        assert_parity(reference, model, optimizers=pair)
    if world.rank == 3:
        model[0].weight.grad = None
    with diverges(r"0\.weight: on rank 3, the gradient is missing"):
        assert_parity(reference, model)


@pytest.mark.ranks(2)
def test_torch_fsdp_in_mixed_precision(world):
    reference, model = transformer(world.device)
    policy = torch_fsdp.MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    torch_fsdp.fully_shard(model, mesh=world.mesh(dp=2), mp_policy=policy)
    batch = torch.randn(6, 5, 16, device=world.device)
    backward(reference, batch)
    backward(model, own_rows(world, batch))
    assert_parity(reference, model)
    model[1].q.weight.grad *= 2
    with diverges(r"1\.q\.weight.*summed and not averaged"):
        assert_parity(reference, model)


@pytest.mark.ranks(2)
def test_torch_pipeline(world):
    reference, model = mlp(world.device)
    stage = PipelineStage(model[2:] if world.rank else model[:2], world.rank, 2, world.device)
    batch = torch.randn(6, 5, device=world.device)
    backward(reference, batch)
    schedule = Schedule1F1B(stage, 3, loss_fn=lambda output, _: output.square().mean())
    schedule.step(target=batch) if world.rank else schedule.step(batch)
    assert_parity(reference, stage)
    if world.rank:
        model[3].bias.grad *= 3
    with diverges(r"3\.bias: on rank 1, the gradient is 3.00 times the reference\n"):
        assert_parity(reference, stage)


@pytest.mark.ranks(2)
def test_a_tied_weight_counts_under_either_name_and_meta_is_not_held(world):
    reference = nn.Sequential(*(nn.Linear(2, 2, device=world.device) for _ in range(2)))
    reference[1].weight = reference[0].weight
    model = copy.deepcopy(reference)
    model[1 - world.rank] = nn.Linear(2, 2, device="meta")
    assert_parity(reference, model)
    model[1].weight = None
    assert_parity(reference, model)


@pytest.mark.ranks(3)
def test_gradients_that_were_never_reduced(world):
    reference, model = mlp(world.device)
    batch = torch.randn(6, 5, device=world.device)
    backward(reference, batch)
    backward(model, own_rows(world, batch))
    with diverges(
        r"0\.weight: .*replicas 0 and 1 differ, and their mean fits.*rank 1 +the gradient"
    ):
        assert_parity(reference, model)
