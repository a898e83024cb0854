"""Wrong updates show in the values alone, and the allowance for noise hides no wrong gradient."""

import copy

import pytest
import torch
from torch import nn

from hyper_parallel.testing import assert_parity
from hyper_parallel.testing.numerics import steps
from tests.testing.numerics.helpers import backward, diverges, optimizers_for, train, transformer


def trained(name, dtype=torch.float32, count=2, speed=1, prepare=lambda model: None):
    reference, model = transformer(dtype=dtype)
    prepare(model)
    batches = torch.randn(count, 8, 5, 16, dtype=dtype)
    pair = optimizers_for(reference, name), optimizers_for(model, name, speed)
    train(reference, pair[0], batches)
    train(model, pair[1], batches, microbatches=4)
    return reference, model, pair


def values_only(*arguments, **options):
    reference, model, _ = trained(*arguments, **options)
    reference.zero_grad()
    model.zero_grad()
    return reference, model


@pytest.mark.parametrize("speed", [0.5, 2])
@pytest.mark.parametrize("name", ["sgd", "adam", "muon", "rmsprop", "adadelta"])
def test_a_wrong_learning_rate_in_bfloat16(name, speed):
    with diverges(r"0\.\w+\.\w+: on rank 0, the value"):
        assert_parity(*values_only(name, torch.bfloat16, speed=speed))


def test_a_wrong_learning_rate_is_named_and_rtol_overrules_it():
    nets = values_only("adam", count=1, speed=2)
    with diverges(r"0\.norm\.weight: .* has had an update that is 2\.00 times the reference\n"):
        assert_parity(*nets)
    assert_parity(*values_only("adam", torch.bfloat16, speed=1.5), rtol=0.9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("change", "text"), [(torch.zeros_like, ""), (torch.neg, r"update that is -[01]\.\d\d times")]
)
def test_a_wrong_bias_update_with_gradients_and_optimizers_gone(dtype, change, text):
    nets = values_only("adam", dtype, prepare=lambda m: m[1].v.bias.register_hook(change))
    with diverges(rf"1\.v\.bias: .*{text}"):
        assert_parity(*nets)


def test_a_parameter_that_was_never_updated():
    nets = values_only("adam", count=1, prepare=lambda m: m[1].up.requires_grad_(False))
    with diverges(r"1\.up\.weight: on rank 0, the value was never updated"):
        assert_parity(*nets)


@pytest.mark.parametrize(("name", "key"), [("rprop", "step_size"), ("rmsprop", "momentum_buffer")])
@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.1), (torch.bfloat16, 2)], ids=str)
def test_states_that_follow_the_sign(name, key, dtype, factor):
    reference, model, pair = trained(name, dtype, count=3)
    state = pair[1][0].state
    state[model[0].k.bias][key].uniform_(5e-4, 2e-3)  # Its gradient's signs are chance.
    assert_parity(reference, model, optimizers=pair)
    state[model[1].up.weight][key] *= factor
    with diverges(rf"1\.up\.weight: .*{key}"):
        assert_parity(reference, model, optimizers=pair)


def test_drift_does_not_explain_a_scaled_gradient():
    reference, model, _ = trained("muon", count=3)
    model[0].v.weight.grad *= 1.02
    for rtol in (None, 1e-3):
        with diverges(r"0\.v\.weight: on rank 0, the gradient is 1\.02 times"):
            assert_parity(reference, model, rtol=rtol)
    assert_parity(reference, model, rtol=0.03)


def test_nothing_has_drifted_until_a_gradient_is_taken_after_a_step():
    reference, model, _ = trained("muon", count=1)
    model[0].v.weight.grad += 1e-3 * model[0].v.weight.grad.roll(1)
    with diverges(r"0\.v\.weight: on rank 0, the gradient differs"):
        assert_parity(reference, model)
    batch = torch.randn(8, 5, 16)
    for net in (reference, model):
        net.zero_grad()
        backward(net, batch)
    assert_parity(reference, model)


def test_a_float32_reference_for_a_model_that_rounds_its_steps_away():
    reference = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 4))
    model, batches = copy.deepcopy(reference).bfloat16(), torch.randn(2, 32, 16)
    train(reference, optimizers_for(reference, "adam"), batches)
    train(model, optimizers_for(model, "adam"), batches.bfloat16())
    assert (model[0].weight == 1).all()
    assert_parity(reference, model)


def test_a_reference_that_was_trained_elsewhere():
    reference, model = values_only("adam")
    assert_parity(copy.deepcopy(reference), model)


def test_only_the_smallest_parameters_are_copied(monkeypatch):
    monkeypatch.setattr(steps, "MOST_COPIED_ELEMENTS", 600)
    reference, model = values_only("adam")
    assert steps.history_of(model[0].up.weight).start is None
    assert steps.history_of(model[1].down.bias).start is not None
    assert_parity(reference, model)


def test_a_value_that_starts_at_zero_turns_with_its_gradient():
    gradient, turn = torch.randn(2, 256, dtype=torch.bfloat16)
    reference, turned, stretched = (nn.Parameter(torch.zeros_like(gradient)) for _ in range(3))
    reference.grad, turned.grad, stretched.grad = gradient, gradient + 0.1 * turn, 1.4 * gradient
    for parameter in (reference, turned, stretched):
        torch.optim.SGD([parameter]).step()
        parameter.grad = None
    assert_parity(reference, turned)
    with diverges("tensor: on rank 0, the value is 1.40 times"):
        assert_parity(reference, stretched)


def test_the_hook_does_not_read_a_freed_parameter():
    parameter = nn.Parameter(torch.ones(64))
    parameter.untyped_storage().resize_(0)
    torch.optim.SGD([parameter]).step()
    assert steps.history_of(parameter).start is None


def test_the_hook_lets_unusual_parameters_be():
    def step(parameter):
        torch.optim.SGD([parameter]).step()
        assert steps.history_of(parameter) is None
        return parameter

    step(nn.UninitializedParameter())
    step(nn.Parameter(torch.eye(2).to_sparse()))
    torch.func.vmap(step)(torch.ones(2, 3))


@pytest.mark.ranks(1, sanitize=True)
def test_the_hooks_copies_are_not_device_memory(world):
    parameter = nn.Parameter(torch.ones(1000, device=world.device))
    parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.SGD([parameter])
    with world.memory() as memory:
        optimizer.step()
    assert steps.history_of(parameter).start is not None
    assert memory.peak_bytes == 0


def test_one_shard_or_one_element_of_a_gradient_is_off_in_bfloat16():
    reference, model, _ = trained("adam", torch.bfloat16)
    assert_parity(reference, model)
    weight = model[1].down.weight
    right = weight.grad
    for spoil in (
        lambda gradient: gradient.chunk(4)[1].zero_(),
        lambda gradient: gradient.chunk(2)[1].mul_(0.85),
        lambda gradient: gradient.chunk(2, dim=1)[1].mul_(1.15),
        lambda gradient: gradient[3, 4].add_(0.15 * right.norm()),
    ):
        weight.grad = right.clone()
        spoil(weight.grad)
        with diverges(r"1\.down\.weight: on rank 0, the gradient"):
            assert_parity(reference, model)


def test_one_element_is_off_after_muon():
    reference, model, _ = trained("muon", count=1)
    model[0].v.weight.data[3, 4] += 5e-3
    with diverges(r"0\.v\.weight: on rank 0, the value"):
        assert_parity(reference, model)


def test_adam_leaves_an_embeddings_unused_rows_alone():
    reference = nn.Embedding(9, 4)
    model = copy.deepcopy(reference)
    for net in (reference, model):
        train(net, optimizers_for(net, "adam", speed=10), torch.tensor([[1, 2], [2, 3]]))
    assert_parity(reference, model)
    model.weight.data[0, 0] += 2e-3
    with diverges("weight: on rank 0, the value"):
        assert_parity(reference, model)
