import copy
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp as torch_fsdp
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from hyper_parallel.testing import compare_activations
from tests.testing.numerics.helpers import (
    backward,
    diverges,
    mlp,
    optimizers_for,
    own_rows,
    train,
    transformer,
)


def run_both(reference, model, batch, rows=None, microbatches=1):
    with compare_activations(reference, model):
        backward(reference, batch)
        backward(model, batch if rows is None else rows, microbatches)


def double_the_gradient_into(module):
    module.register_forward_pre_hook(lambda _, args: 2 * args[0] - args[0].detach())


@pytest.mark.parametrize("microbatches", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_first_wrong_output_or_gradient(dtype, microbatches):
    reference, model = transformer(dtype=dtype)
    batch = torch.randn(7, 5, 16, dtype=dtype)
    run_both(reference, model, batch, microbatches=microbatches)
    double_the_gradient_into(model[1].down)
    with diverges(
        r"1\.down: on rank 0, the gradient is right at its output.* of 1\.up it is [12]\.\d\d times"
    ):
        run_both(reference, model, batch, microbatches=microbatches)
    model[1].k.weight.data *= 2
    with diverges(r"1\.k: on rank 0, the output is [12]\.\d\d times.*test_activations.py"):
        run_both(reference, model, batch, microbatches=microbatches)


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_after_steps_only_a_right_models_drift_is_allowed_for(name):
    reference, model = transformer()
    batches = torch.randn(5, 8, 5, 16)
    train(reference, optimizers_for(reference, name, speed=3), batches[1:])
    train(model, optimizers_for(model, name, speed=3), batches[1:], microbatches=4)
    with diverges("0"), compare_activations(reference, model, rtol=1e-4):
        reference(batches[0]), model(batches[0])
    run_both(reference, model, batches[0])
    model[1].v.bias.data += 0.2
    with diverges(r"1\.v: on rank 0, the output"):
        run_both(reference, model, batches[0])


def test_a_scaled_loss_and_swapped_rows():
    reference, model = mlp()
    batch = torch.randn(4, 5)
    with (
        diverges("3: .*gradient of the output is 2.00 times"),
        compare_activations(reference, model),
    ):
        reference(batch).sum().backward()
        (2 * model(batch)).sum().backward()
    with diverges("0: .*permuted"):
        run_both(reference, model, batch, batch.flip(0))


def test_a_parameters_gradient():
    reference, model = mlp()
    model[2].weight.register_hook(lambda gradient: 3 * gradient)
    with diverges("2: on rank 0, the gradient of its weight is 3.00 times"):
        run_both(reference, model, torch.randn(4, 5))


def test_recomputation_and_in_place_layers():
    reference = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))
    model, batch = copy.deepcopy(reference), torch.randn(5, 3)
    with compare_activations(reference, model):
        backward(reference, batch)
        backward(lambda x: checkpoint(model, x, use_reentrant=False), batch)


def test_a_compiled_model_is_compared_as_a_whole():
    reference, model = mlp()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    run_both(reference, compiled, torch.randn(4, 5))
    model[2].bias.data += 1
    with diverges("the model: on rank 0, the output"):
        run_both(reference, compiled, torch.randn(4, 5))


def test_nested_outputs():
    @dataclass
    class Result:
        parts: dict

    class Nested(nn.Linear):
        def forward(self, x):
            return Result({"pair": (x, super().forward(x)), "nothing": None})

    reference, model = Nested(2, 2), Nested(2, 2)
    with (
        diverges(r"the model: .*output\.parts\['pair'\]\[1\]"),
        compare_activations(reference, model),
    ):
        reference(torch.ones(2))
        model(torch.ones(2))


def test_misuse_and_exceptions_leave_no_hook():
    reference, model = mlp()
    with (
        pytest.raises(ValueError, match="no module run in both"),
        compare_activations(reference, model),
    ):
        reference(torch.ones(5))
    with pytest.raises(ValueError, match="share modules"), compare_activations(model, model):
        pass
    with pytest.raises(TypeError, match="is a tensor"), compare_activations(model, torch.ones(1)):
        pass
    with pytest.raises(KeyError), compare_activations(reference, model):
        raise KeyError
    assert not any(module._forward_hooks for net in (reference, model) for module in net.modules())


class Language(nn.Module):
    """Has equal rows with unequal gradients, an output that the batch shares, and a loss."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions, self.head = (
            nn.Embedding(3, 4),
            nn.Embedding(5, 4),
            nn.Linear(4, 3),
        )

    def forward(self, ids):
        hidden = self.tokens(ids.flatten()).unflatten(0, ids.shape)
        logits = self.head(hidden + self.positions(torch.arange(5, device=ids.device)))
        return nn.functional.cross_entropy(logits.transpose(1, 2), ids.roll(1, 1))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_data_parallelism(world, wrapper):
    reference = Language().to(world.device)
    inner = model = copy.deepcopy(reference)
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    else:
        torch_fsdp.fully_shard(model, mesh=world.mesh(dp=2))
    ids = torch.randint(3, (5, 5), device=world.device)
    for rows in (own_rows(world, ids), ids[world.rank :: 2]):
        run_both(reference, model, ids, rows)
    if world.rank == 1:
        inner.head.register_forward_hook(lambda _module, _args, output: output + 0.01)
    with diverges("head: on rank 1, the output differs"):
        run_both(reference, model, ids, rows)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("local", [True, False])
def test_sequence_and_tensor_parallelism(world, local):
    layers = nn.LayerNorm(4), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)
    reference = nn.Sequential(*layers).to(world.device)
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1), use_local_output=local),
        "3": RowwiseParallel(output_layouts=Shard(1)),
    }
    model = parallelize_module(copy.deepcopy(reference), world.mesh(tp=2), plan)
    batch = torch.randn(3, 4, 4, device=world.device)
    tokens = batch.chunk(2, dim=1)[world.rank]
    run_both(reference, model, batch, tokens)
    if world.rank == 1:
        model[1].weight.detach().to_local().mul_(2)
    with diverges("1: on rank 1," if local else "1: on ranks 0-1,"):
        run_both(reference, model, batch, tokens)


@pytest.mark.ranks(2)
def test_a_layer_that_was_cut_by_hand_yields_terms(world):
    reference = nn.Sequential(nn.Linear(4, 3, bias=False, device=world.device))
    model = copy.deepcopy(reference)
    model[0].weight = nn.Parameter(reference[0].weight.detach().chunk(2, dim=1)[world.rank])
    batch = torch.randn(5, 4, device=world.device)
    columns = batch.chunk(2, dim=1)[world.rank]
    with diverges("the model: on ranks 0-1"), compare_activations(reference, model):
        reference(batch), model(columns)
    model.register_forward_hook(lambda _module, _args, output: dist.all_reduce(output))
    with compare_activations(reference, model), torch.no_grad():
        reference(batch), model(columns)


@pytest.mark.ranks(2)
def test_torch_pipeline(world):
    reference, model = mlp(world.device)
    stage = PipelineStage(model[2:] if world.rank else model[:2], world.rank, 2, world.device)
    schedule = ScheduleGPipe(stage, 3, loss_fn=lambda output, _: output.square().mean())
    batch = torch.randn(6, 5, device=world.device)

    def run():
        with compare_activations(reference, stage):
            backward(reference, batch)
            schedule.step(target=batch) if world.rank else schedule.step(batch)

    run()
    model[2].bias.data += 1
    with diverges("2: on rank 1, the output differs"):
        run()


@pytest.mark.parametrize("rows", [slice(0, 64), slice(1, None, 2)], ids=["chunk", "strided"])
def test_rows_of_one_number_are_told_apart(rows):
    reference = nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()).bfloat16()
    model, batch = copy.deepcopy(reference), torch.randn(128, 3).bfloat16()
    labels = torch.randn(128, 1)

    def run():
        with compare_activations(reference, model):
            (reference(batch) - labels).square().mean().backward()
            (model(batch[rows]) - labels[rows]).square().mean().backward()

    run()
    model[0].weight.data *= 0.5  # Each output is still near some other row's.
    with diverges("0: on rank 0, the output"):
        run()


def test_equal_first_inputs_do_not_decide_the_rows():
    class Score(nn.Module):
        def __init__(self):
            super().__init__()
            self.items, self.head = nn.Embedding(32, 6), nn.Linear(6, 1)

        def forward(self, user, item):
            return self.head(self.items(item) * user)

    reference, users, items = Score(), torch.ones(32, 6), torch.randperm(32)
    model = copy.deepcopy(reference)
    with compare_activations(reference, model):
        reference(users, items), model(users[1::2], items[1::2])
    model.head.bias.data += 0.01
    with diverges("head: on rank 0, the output"), compare_activations(reference, model):
        reference(users, items), model(users[1::2], items[1::2])


def test_samples_may_be_on_another_dim():
    reference, batch = nn.LSTM(3, 4, num_layers=2), torch.randn(5, 6, 3)
    model = copy.deepcopy(reference)

    def run():
        with compare_activations(reference, model):
            reference(batch), model(batch[:, [4, 0, 3]])

    run()
    model.bias_hh_l1.data += 0.1
    with diverges("the model: on rank 0, the output"):
        run()


@pytest.mark.parametrize("given", [torch.tensor(2.0), torch.eye(3).to_sparse()], ids=["0-d", "coo"])
def test_any_tensor_may_be_the_input(given):
    class Scale(nn.Linear):
        def forward(self, x):
            return x.to_dense() * self.weight

    reference = Scale(3, 3)
    model = copy.deepcopy(reference)
    with compare_activations(reference, model):
        reference(given), model(given)
    model.weight.data *= 2
    with diverges("the model: .* is 2.00 times"), compare_activations(reference, model):
        reference(given), model(given)


def test_a_noisy_bias_also_moves_the_outputs_of_modules_without_parameters():
    class Centred(nn.Sequential):
        """The mean is taken away, so the bias's true gradient is zero."""

        def forward(self, x):
            x = super().forward(x)
            return x - x.mean(1, keepdim=True)

    reference = Centred(nn.Sequential(nn.Linear(8, 8)), nn.Flatten(2))
    model, batches = copy.deepcopy(reference), torch.randn(2, 8, 5, 8)
    batches[1] *= 100  # So that the noise is above Adam's eps.
    train(reference, optimizers_for(reference, "adam"), batches[1:])
    train(model, optimizers_for(model, "adam"), batches[1:], microbatches=4)
    assert not torch.allclose(reference[0][0].bias, model[0][0].bias, rtol=0, atol=2e-4)
    run_both(reference, model, batches[0])
    model[1].register_forward_hook(lambda _module, _args, output: output + 0.05)
    with diverges("1: on rank 0, the output"):
        run_both(reference, model, batches[0])
