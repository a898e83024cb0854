"""Rounding is no divergence, and does not hide one. One process is enough to show both."""

import copy
import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hyper_parallel.testing import Divergence, assert_parity
from hyper_parallel.testing.numerics import steps
from tests.testing.numerics.helpers import (
    backward,
    diverges,
    mlp,
    optimizers_for,
    train,
    transformer,
)


@pytest.mark.parametrize("name", ["sgd", "adam", "muon", "rmsprop", "rprop"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_microbatching_is_no_divergence_whatever_is_left_to_judge_by(dtype, name):
    reference, model = transformer(dtype=dtype)
    batches = torch.randn(3, 8, 5, 16, dtype=dtype)
    pair = optimizers_for(reference, name), optimizers_for(model, name)
    train(reference, pair[0], batches)
    train(model, pair[1], batches, microbatches=4)
    assert_parity(reference, model, optimizers=pair)
    reference.zero_grad()
    model.zero_grad()
    assert_parity(reference, model)
    del pair
    assert_parity(reference, model)
    model[1].up.weight.data *= 2
    with pytest.raises(Divergence, match=r"^divergence: 1\.up\.weight"):
        assert_parity(reference, model)


def test_adam_does_magnify_the_key_bias():
    reference, model = transformer()
    batches = torch.randn(2, 8, 5, 16)
    for net, microbatches in ((reference, 1), (model, 4)):
        train(net, optimizers_for(net, "adam"), batches, microbatches)
    assert (model[0].k.bias - reference[0].k.bias).norm() > 0.1 * reference[0].k.bias.norm()
    assert_parity(reference, model)
    with pytest.raises(Divergence, match=r"0\.k\.bias"):
        assert_parity(reference, model, rtol=1e-3, atol=0)
    model[1].v.weight.grad *= 1.002
    with pytest.raises(Divergence, match=r"1\.v\.weight"):
        assert_parity(reference, model)


def test_adams_allowance_does_not_hide_a_bias_that_is_never_stepped():
    reference, model = mlp()
    batches = torch.randn(1, 8, 5)
    train(reference, [torch.optim.Adam(reference.parameters())], batches)
    train(model, [torch.optim.Adam(list(model.parameters())[:-1])], batches)
    with pytest.raises(Divergence, match=r"^divergence: 3\.bias"):
        assert_parity(reference, model)


@pytest.mark.parametrize("rank", [1, 64])
def test_muons_allowance_follows_the_rank_of_the_gradient(rank):
    def stepped(gradient):
        weight = nn.Parameter(torch.zeros(16, 16))
        weight.grad = gradient
        torch.optim.Muon([weight]).step()
        return weight

    gradient = torch.randn(16, rank) @ torch.randn(rank, 16)
    reference, model = stepped(gradient), stepped(gradient * (1 + 5e-5 * torch.randn(16, 16)))
    assert not torch.equal(reference, model)
    assert_parity(reference, model)
    model.data *= 3 if rank == 1 else 1.25
    with pytest.raises(Divergence, match="the value"):
        assert_parity(reference, model)


def test_a_bias_before_batch_norm():
    reference = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 2))
    model, batches = copy.deepcopy(reference), torch.randn(4, 16, 5)
    train(reference, [torch.optim.Adam(reference.parameters(), lr=0.01)], batches)
    train(model, [torch.optim.Adam(model.parameters(), lr=0.01)], batches.flip(1))
    assert_parity(reference, model)
    model[1].num_batches_tracked += 1
    with pytest.raises(Divergence, match=r"1\.num_batches_tracked.*is 5, and the reference 4"):
        assert_parity(reference, model)


def test_autocast_is_judged_as_bfloat16():
    reference, model = transformer()
    batch = torch.randn(8, 5, 16)
    backward(reference, batch)
    with torch.autocast("cpu"):
        backward(model, batch)
    assert_parity(reference, model)
    model[0].v.weight.grad *= 1.125
    with pytest.raises(Divergence, match=r"0\.v\.weight.*1\.1\d times"):
        assert_parity(reference, model)


def test_the_stated_formula_decides():
    @given(st.floats(1e-6, 0.5), st.floats(0, 2), st.sampled_from([0.99, 1.01]))
    def check(rtol, atol, share):
        reference, direction = torch.randn(2, 9, dtype=torch.float64)
        error = share * (atol + rtol * reference.norm())
        model = reference + error * direction / direction.norm()
        if share < 1:
            assert_parity(reference, model, rtol=rtol, atol=atol)
        else:
            with pytest.raises(Divergence):
                assert_parity(reference, model, rtol=rtol, atol=atol)

    check()


@pytest.mark.parametrize(
    ("dtype", "passes", "fails"),
    [(torch.float64, 1e-11, 1e-7), (torch.float32, 1e-5, 1e-3), (torch.bfloat16, 1e-2, 0.1)],
)
def test_defaults_by_dtype(dtype, passes, fails):
    reference = torch.randn(40, dtype=dtype)
    assert_parity(reference, reference * (1 + passes))
    with pytest.raises(Divergence):
        assert_parity(reference, reference * (1 + fails))


def test_rates_add_up_across_optimizers_and_nothing_is_kept_alive():
    parameter = nn.Parameter(torch.ones(2))
    parameter.grad = torch.ones(2)
    for rate in (0.5, 0.25):
        optimizer = torch.optim.Adam([parameter], lr=rate)
        optimizer.step()
    resumed = torch.optim.Adam([other := nn.Parameter(torch.ones(2))])
    resumed.load_state_dict(optimizer.state_dict())
    steps.adopt(resumed)
    assert steps.history_of(other).travel.total == 0.25
    history = steps.history_of(parameter)
    assert (history.travel.total, history.start.tolist()) == (0.75, [1, 1])
    alive = [weakref.ref(each) for each in (optimizer, parameter, history.start)]
    del optimizer, parameter, history
    gc.collect()
    assert [each() for each in alive] == [None] * 3
    torch.utils.swap_tensors(other, nn.Parameter(torch.ones(2)))


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_autocast_is_still_known_after_zero_grad(name):
    reference, model = transformer()
    batches = torch.randn(2, 8, 5, 16)
    for net, microbatches in ((reference, 1), (model, 4)):
        with torch.autocast("cpu", cache_enabled=False):
            train(net, optimizers_for(net, name), batches, microbatches)
        net.zero_grad()
    assert_parity(reference, model)
    model[1].up.weight.data *= 2
    with pytest.raises(Divergence, match=r"1\.up\.weight"):
        assert_parity(reference, model)


def test_steps_taken_before_the_import_are_found(monkeypatch):
    reference, model = transformer()
    pair = optimizers_for(reference, "adam"), optimizers_for(model, "adam")
    batches = torch.randn(2, 8, 5, 16)
    with monkeypatch.context() as unhooked:
        unhooked.setattr(steps, "_add_steps", lambda *_, late: None)
        train(reference, pair[0], batches)
        train(model, pair[1], batches, microbatches=4)
    with pytest.raises(Divergence, match=r"k\.bias"):
        assert_parity(reference, model)
    steps._adopt_all()
    assert_parity(reference, model)


def test_parameters_may_come_from_a_generator():
    reference, model = mlp()
    assert_parity(reference.parameters(), model.parameters())
    model[2].weight.data *= 2
    with pytest.raises(Divergence, match=r"^divergence: 2: "):
        assert_parity(reference.parameters(), model.parameters())


@pytest.mark.parametrize(("terms", "scale"), [(1, 0.37), (4, 1), (3, 1 / 3)])
def test_autocast_is_known_after_accumulation_and_clipping(terms, scale):
    reference, model = transformer()
    batch = torch.randn(12, 5, 16)
    backward(reference, batch)
    with torch.autocast("cpu", cache_enabled=False):
        backward(model, batch, terms)
    for parameter in (*reference.parameters(), *model.parameters()):
        parameter.grad *= scale
    assert_parity(reference, model)


@pytest.mark.parametrize(
    "make", [torch.randn, lambda n: torch.arange(n) / 7, lambda n: torch.randint(999, (n,)) * 0.3]
)
def test_other_gradients_are_not_taken_for_autocast(make):
    for count in (8, 12, 64, 2000):
        reference, model = (nn.Parameter(torch.ones(count // 4, 4)) for _ in range(2))
        reference.grad = make(count).reshape(-1, 4)
        model.grad = reference.grad * 1.001
        with diverges("tensor: .*1.001 times"):
            assert_parity(reference, model)


def test_float16_autocast_is_judged_as_float16():
    reference, model = transformer()
    batch = torch.randn(8, 5, 16)
    backward(reference, batch)
    with torch.autocast("cpu", torch.float16):
        backward(model, batch)
    assert_parity(reference, model)
    model[0].v.weight.grad *= 1.03
    with diverges(r"0\.v\.weight"):
        assert_parity(reference, model)


def test_balanced_labels_leave_only_noise_in_the_last_bias():
    reference = nn.Linear(32, 1).bfloat16()
    model, batch = copy.deepcopy(reference), torch.randn(64, 32).bfloat16()
    terms = torch.cat([half := torch.rand(32, 1) + 0.5, -half[torch.randperm(32)]]).bfloat16()
    reference(batch).backward(terms)
    model(batch).backward(terms + 2**-7)  # As one more rounding of the outputs would leave.
    assert reference.bias.grad == 0 and model.bias.grad > 0.4
    assert_parity(reference, model)
    model.bias.grad += model.weight.grad.std()
    with diverges("bias"):
        assert_parity(reference, model)


def test_sums_of_bfloat16_gradients_are_not_taken_for_float16():
    reference, model = (nn.Parameter(torch.ones(8, 8)) for _ in range(2))
    model.grad = torch.randn(2, 8, 8).bfloat16().float().sum(0).half().float()
    reference.grad = model.grad + 0.14 * torch.randn(8, 8)
    assert_parity(reference, model)
    model.grad *= 1.25
    with diverges("tensor"):
        assert_parity(reference, model)
