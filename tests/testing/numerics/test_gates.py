"""A ReLU whose input rounding moves across zero, and faults that must not pass for one."""

import copy

import pytest
import torch
from torch import nn

from hyper_parallel.testing import assert_parity, compare_activations
from hyper_parallel.testing.numerics.patterns import element_limit
from tests.testing.numerics.helpers import backward, diverges, optimizers_for, train


class Functional(nn.Module):
    def forward(self, x):
        return x.relu()


def on_the_edge(gate=nn.ReLU, gap=1e-6):
    """Two models in which one unit's input for one sample lies `gap` above and below zero."""
    layers = nn.Linear(32, 64), nn.Linear(64, 64), gate(), nn.Linear(64, 4)
    reference, batch = nn.Sequential(*layers), torch.randn(128, 32)
    reference[1].bias.data[5] -= reference[:2](batch)[:, 5].median().item() - gap
    model = copy.deepcopy(reference)
    model[1].bias.data[5] -= 2 * gap
    return reference, model, batch


@pytest.mark.parametrize("gate", [nn.ReLU, Functional])
def test_a_flipped_gate_is_no_divergence(gate):
    reference, model, batch = on_the_edge(gate)
    with compare_activations(reference, model):
        backward(reference, batch)
        backward(model, batch)
    with diverges(r"0\.weight"):
        assert_parity(reference, model, rtol=1e-4)
    assert_parity(reference, model)
    model[0].weight.grad *= 1.01
    with diverges(r"0\.weight"):
        assert_parity(reference, model)


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_nor_is_the_step_that_follows_it(name):
    reference, model, batch = on_the_edge()
    pair = optimizers_for(reference, name), optimizers_for(model, name)
    for net, optimizers in zip((reference, model), pair, strict=True):
        train(net, optimizers, [batch])
    assert_parity(reference, model, optimizers=pair)
    reference.zero_grad()
    model.zero_grad()
    assert_parity(reference, model)


@pytest.mark.parametrize(
    ("gate", "where", "with_bias"),
    [
        (nn.Tanh, 5, True),
        (nn.ReLU, 5, False),
        (nn.ReLU, (5, 7), True),
        (nn.ReLU, slice(8, 16), True),
        (nn.ReLU, slice(None), True),
    ],
    ids=["no gate", "a right bias", "one element", "one shard", "every row"],
)
def test_other_small_errors_are_no_flip(gate, where, with_bias):
    reference, model, batch = on_the_edge(gate, gap=0)
    backward(reference, batch)
    backward(model, batch)
    weight, bias = model[1].weight.grad, model[1].bias.grad
    weight[where] += 0.02 * weight.std() * torch.randn_like(weight[where]).sign()
    bias[5] += 0.02 * bias.std() * with_bias
    with diverges(r"1\.weight"):
        assert_parity(reference, model)


@pytest.mark.parametrize(("shape", "is_fault"), [((64,), False), ((64, 1), False), ((8, 8), True)])
def test_one_wrong_element_may_be_a_flip_only_where_it_is_a_row(shape, is_fault):
    expected = torch.randn(shape)
    actual = expected.clone()
    actual.view(-1)[5] += 1
    assert (element_limit(actual, expected, allowed=0.1) < 1) == is_fault


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 4)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        chosen = nn.functional.one_hot(self.router(x).argmax(-1), 4)
        return sum(chosen[:, [index]] * expert(x) for index, expert in enumerate(self.experts))


def rerouting_twins(dtype):
    """Two models whose routers differ by a rounding error, which sends one token elsewhere."""
    reference = nn.Sequential(Experts(), nn.Linear(16, 4)).to(dtype)
    batch = torch.randn(128, 16, dtype=dtype)
    batch[0] = 0
    reference[0].router.bias.data = torch.tensor([0.25, 0.25, 0, 0], dtype=dtype)
    model = copy.deepcopy(reference)
    model[0].router.bias.data[1] *= 1 + torch.finfo(dtype).eps
    for net in (reference, model):
        net[0].experts[1].bias.data += 2
    return reference, model, batch


def test_in_16_bits_a_token_may_go_to_another_expert():
    reference, model, batch = rerouting_twins(torch.bfloat16)
    with diverges("0: on rank 0, the output"), compare_activations(reference, model, rtol=0.05):
        reference(batch), model(batch)
    with compare_activations(reference, model):
        backward(reference, batch)
        backward(model, batch)
    assert_parity(reference, model)
    model[0].experts[2].weight.grad *= 1.25
    with diverges(r"0\.experts\.2\.weight.*1\.2\d times"):
        assert_parity(reference, model)
    model[1].weight.data *= 1.25
    with diverges("1: on rank 0, the output"), compare_activations(reference, model):
        reference(batch), model(batch)


def test_in_float32_another_expert_is_a_divergence():
    reference, model, batch = rerouting_twins(torch.float32)
    with diverges("0: on rank 0, the output"), compare_activations(reference, model):
        reference(batch), model(batch)
