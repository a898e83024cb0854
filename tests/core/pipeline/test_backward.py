"""The two halves of backward, in one process."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hyper_parallel.core.pipeline import backward
from hyper_parallel.core.pipeline.backward import Entrance, input_half
from tests.core.pipeline.helpers import WIDTH, Apply, blocks


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum(0)


def hooked(linear, x):
    y = linear(x)
    y.register_hook(lambda grad: grad * 3)
    return y


def written_through_a_view(linear, x):
    y = x.clone()
    y[:, :2] *= linear.bias[:2]
    return y


def shared_branch(linear, x):
    branch = linear(linear.bias).sin()
    return (x * branch).tanh() * branch


def autocast(linear, x):
    with torch.autocast("cpu"):
        return linear(x).float()


@pytest.fixture(autouse=True, scope="module", params=[0, 10**6], ids=["large", "small"])
def weight_size(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backward, "BATCHED_NUMEL", request.param)
        yield


LAYERS = {
    "plain": lambda linear, x: linear(x).tanh(),
    "weight used twice": lambda linear, x: linear(linear(x).tanh()),
    "broadcast": lambda linear, x: x * linear.bias + linear.weight[0],
    "python function": lambda linear, x: Scale.apply(linear(x), linear.bias),
    "python function on a weight": lambda linear, x: x * Scale.apply(linear.weight, linear.bias)[0],
    "tensor hook": hooked,
    "view": written_through_a_view,
    "in place": lambda linear, x: linear(x.clone().relu_()),
    "shared branch": shared_branch,
    "input ignored": lambda linear, x: linear(x.detach()),
    "weight unused": lambda linear, x: x,
    "one result of two": lambda linear, x: (x * linear.bias).sort(1)[0],
    "checkpoint": lambda linear, x: checkpoint(
        lambda y: linear(linear(y).tanh()), x, use_reentrant=False
    ),
}


def forward(model, x):
    anchor, box = torch.zeros((), requires_grad=True), [x.clone()]
    (entered,) = Entrance.apply(anchor, box)
    entrance, output = entered.grad_fn, model(entered)
    seeds = [(get_gradient_edge(output), torch.arange(4.0 * WIDTH).view(4, WIDTH).cos())]
    return (seeds, entrance, anchor), box


def check(functions):
    model = nn.Sequential(*map(Apply, functions))
    reference, x = copy.deepcopy(model), torch.randn(4, WIDTH)
    arguments, box = forward(model, x)
    weight_half = input_half(*arguments)
    reference(x.requires_grad_()).backward(arguments[0][0][1])
    del arguments
    torch.testing.assert_close(box[0], x.grad)
    early = [weight.grad for weight in model.parameters() if weight.grad is not None]
    weight_half()
    torch.testing.assert_close(*([w.grad for w in m.parameters()] for m in (model, reference)))
    return early


@pytest.mark.parametrize("function", [*LAYERS.values(), autocast], ids=[*LAYERS, "autocast"])
def test_halves_make_the_whole(function):
    assert not check([function, function]), "no weight has a gradient before the weight half"


@given(st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=5))
def test_any_mix_of_layers(names):
    torch.manual_seed(0)
    assert not check(LAYERS[name] for name in names)


def test_reentrant_checkpointing_runs_whole_in_the_input_half():
    assert check([lambda linear, x: checkpoint(linear, x, use_reentrant=True)])


@pytest.mark.parametrize("weight_size", [0], indirect=True)
def test_a_compiled_layer_runs_whole_in_the_input_half():
    assert check([torch.compile(LAYERS["plain"], backend="aot_eager")])


def test_each_half_does_half_the_matmuls():
    model = nn.Sequential(*blocks(3), Apply(LAYERS["weight used twice"]))
    arguments, _ = forward(model, torch.randn(4, WIDTH))
    with FlopCounterMode(display=False) as first:
        weight_half = input_half(*arguments)
    with FlopCounterMode(display=False) as second:
        weight_half()
    assert first.get_total_flops() == second.get_total_flops() == 5 * (2 * 4 * WIDTH * WIDTH)


def test_hooks_on_weights_fire_once():
    model, calls = nn.Sequential(*blocks(1), Apply(LAYERS["weight used twice"])), []
    for name, weight in model.named_parameters():
        weight.register_hook(lambda _, name=name: calls.append(name))
    input_half(*forward(model, torch.randn(4, WIDTH))[0])()
    assert sorted(calls) == sorted(dict(model.named_parameters()))
