import copy
import dataclasses
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.optimizer import register_optimizer_step_post_hook

from hyper_parallel import (
    ChainedOptimizer,
    Muon,
    SwapOptimizer,
    SwapOptimizerConfig,
    is_muon_optimizer,
    is_swap_optimizer,
    swap_optimizer,
    validate_state_keys,
)
from tests.core.optimizer.helpers import (
    IMPLEMENTATIONS,
    MATRICES,
    SHAPES,
    assert_identical,
    assert_same,
    assert_train_alike,
    make_params,
    params_of,
    set_grads,
    swapped,
    train,
    trained_twins,
    twins,
)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS, ids=str)
@pytest.mark.parametrize("kind", [Adam, AdamW])
def test_adam_is_bit_identical_over_groups_and_dtypes(kind, implementation, packed):
    def build():
        groups = [
            {"params": make_params(), "amsgrad": True},
            {"params": make_params(dtype=torch.bfloat16), "maximize": True, "lr": 0.03},
            {"params": make_params(dtype=torch.float64), "betas": (0.4, 0.7)},
        ]
        return kind(groups, lr=0.1, weight_decay=0.2, **implementation)

    plain, swap = build(), swapped(build(), swap_times=7, packed_swap=packed)
    assert_train_alike(plain, swap)


@pytest.mark.parametrize("kind", [Muon, torch.optim.Muon])
@pytest.mark.parametrize("packed", [True, False])
def test_muon_is_bit_identical(kind, packed):
    plain, swap = trained_twins(
        kind, MATRICES, config={"swap_times": 3, "packed_swap": packed}, lr=0.1
    )
    assert_train_alike(plain, swap, skip={2})


@given(
    sizes=st.lists(st.integers(0, 700), min_size=1, max_size=5),
    skips=st.lists(st.sets(st.integers(0, 4)), min_size=1, max_size=4),
    config=st.fixed_dictionaries(
        {
            "swap_times": st.integers(1, 9),
            "min_numel": st.sampled_from([0, 100]),
            "packed_swap": st.booleans(),
            "state_keys": st.sampled_from([None, (), ("exp_avg",), ("max_exp_avg_sq",)]),
        }
    ),
    implementation=st.sampled_from(IMPLEMENTATIONS),
)
def test_any_config_with_gradients_missing_on_some_steps(sizes, skips, config, implementation):
    plain, swap = twins(shapes=[(n,) for n in sizes], config=config, amsgrad=True, **implementation)
    for step, skip in enumerate(skips):
        train(plain, swap, steps=[step], skip=skip)
    assert_same(plain, swap)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS[:2], ids=str)
def test_strided_and_complex_parameters(implementation):
    def build():
        image, wide, gaps = make_params([(6, 5, 7, 9), (30, 41), (20, 40)])
        views = [image.to(memory_format=torch.channels_last), wide.T, gaps[:, ::2]]
        params = [nn.Parameter(view.detach()) for view in views]
        return AdamW(params + make_params([(900,)], torch.complex64), **implementation)

    plain, swap = build(), swapped(build(), swap_times=9)
    train(plain, swap)
    for optimizer in (plain, swap):
        for param in params_of(optimizer):
            param.grad = param.grad.contiguous()
        optimizer.step()
        image = params_of(optimizer)[0]
        image.data = image.data.contiguous()
    assert_train_alike(plain, swap)


def test_wrapping_after_some_steps_and_wrapping_again():
    plain, inner = AdamW(make_params()), AdamW(make_params())
    train(plain, inner)
    first = swapped(inner)
    train(plain, first)
    second = swapped(inner, swap_times=2, min_numel=400)
    train(plain, second)
    train(plain, first)
    assert_same(plain, second)


def test_add_param_group():
    plain, swap = trained_twins()
    for optimizer in (plain, swap):
        optimizer.add_param_group({"params": make_params([(70, 9), (2,)]), "lr": 0.5})
    assert_train_alike(plain, swap)


@pytest.mark.parametrize("on_inner", [False, True])
def test_schedulers_drive_it_without_warnings(on_inner):
    plain, swap = twins()
    targets = [plain, swap.optimizer if on_inner else swap]
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=9) for o in targets]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(4):
            train(plain, swap, steps=[step])
            for scheduler in schedulers:
                scheduler.step()
    assert_same(plain, swap)


def test_closure_runs_once_with_gradients_on():
    plain, swap = twins()
    losses = []
    for optimizer in (plain, swap):

        def closure(optimizer=optimizer):
            optimizer.zero_grad()
            losses.append(sum(param.square().sum() for param in params_of(optimizer)))
            losses[-1].backward()
            return losses[-1]

        with torch.no_grad():
            assert optimizer.step(closure) is losses[-1]
    assert len(losses) == 2
    assert_same(plain, swap)


@pytest.mark.parametrize("kind", [AdamW, Muon, torch.optim.Muon])
def test_each_hook_runs_once(kind):
    calls = []
    inner = kind(make_params(MATRICES))
    inner.register_step_pre_hook(lambda *_: calls.append("early"))
    swap = swapped(inner)
    swap.register_step_post_hook(lambda optimizer, *_: calls.append(optimizer))
    swap.register_state_dict_post_hook(lambda _, saved: {"nested": saved})
    swap.register_load_state_dict_pre_hook(lambda _, saved: saved["nested"])
    swap.register_load_state_dict_post_hook(lambda optimizer: calls.append(len(optimizer.state)))
    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        train(swap, steps=[0])
    swap.load_state_dict(swap.state_dict())
    assert calls == ["early", swap, "global", len(MATRICES)]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS, ids=str)
def test_grad_scaler_unscales_and_skips_overflows(implementation):
    plain, swap = twins(**implementation)
    for optimizer in (plain, swap):
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        for factor in (float("inf"), 1.0, float("inf"), 2.0):
            optimizer.zero_grad()
            scaler.scale(factor * sum(p.square().sum() for p in params_of(optimizer))).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2
    assert_same(plain, swap)
    assert all(state["step"] == 2 for state in swap.state.values())


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state["exp_avg"].mul_(3),
        lambda state: state["step"].zero_(),
        lambda state: state.update(exp_avg_sq=state["exp_avg"].abs(), step=torch.tensor(9.0)),
        lambda state: state.__ior__({"exp_avg": -state["exp_avg"]}),
        lambda state: setattr(state["exp_avg"], "data", state["exp_avg"] * 2),
        lambda state: state.clear(),
    ],
    ids=["in place", "counter", "replaced", "merged", "data", "cleared"],
)
def test_edits_of_the_state_take_effect(edit):
    plain, swap = trained_twins()
    for optimizer in (plain, swap):
        for state in optimizer.state.values():
            edit(state)
    assert_same(plain, swap)
    assert_train_alike(plain, swap)


def test_state_reads_as_ordinary_dicts():
    plain, swap = trained_twins()
    for ours, theirs in zip(swap.state.values(), plain.state.values(), strict=True):
        assert isinstance(ours, dict)
        assert_identical([{**ours}, ours.copy(), copy.deepcopy(ours)], [theirs] * 3)
        assert repr(ours) == repr(theirs)
    assert "AdamW" in repr(swap)


def test_a_refused_step_changes_nothing():
    plain, swap = trained_twins()
    params_of(swap)[-1].grad = params_of(swap)[-1].grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse gradients"):
        swap.step()
    assert_same(plain, swap)
    assert_train_alike(plain, swap)


def test_a_parameter_listed_twice_is_refused():
    with pytest.warns(UserWarning, match="duplicate"):
        swap = swapped(AdamW(make_params([(99,)]) * 2))
    set_grads(swap, 0)
    with pytest.raises(ValueError, match="twice"):
        swap.step()


def test_config_defaults_and_is_frozen():
    assert dataclasses.astuple(SwapOptimizerConfig()) == (16, None, 1024, True)
    assert SwapOptimizerConfig(state_keys=["exp_avg"]).state_keys == ("exp_avg",)
    assert validate_state_keys(None) is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        SwapOptimizerConfig().swap_times = 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("swap_times", 0),
        ("swap_times", 2.5),
        ("min_numel", -1),
        ("packed_swap", "no"),
        ("state_keys", "exp_avg"),
        ("state_keys", ["step"]),
    ],
)
def test_bad_config_names_the_option(name, value):
    with pytest.raises(ValueError, match=name):
        SwapOptimizerConfig(**{name: value})


class OwnStep(AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("build", "keys", "message"),
    [
        (SGD, None, "SGD"),
        (OwnStep, None, "overrides step"),
        (lambda p: ChainedOptimizer([AdamW(p)]), None, "each leaf"),
        (lambda p: swap_optimizer(AdamW(p)), None, "already"),
        (lambda p: Adam(p, differentiable=True), None, "differentiable"),
        (AdamW, ["momentum_buffer"], "does not own"),
        (Muon, ["exp_avg"], "does not own"),
    ],
)
def test_what_cannot_be_wrapped(build, keys, message):
    with pytest.raises(ValueError, match=message):
        swapped(build(make_params(MATRICES)), state_keys=keys)


def test_config_must_be_a_config():
    with pytest.raises(ValueError, match="SwapOptimizerConfig"):
        swap_optimizer(AdamW(make_params(SHAPES)), {"swap_times": 2})


def test_predicates():
    kinds = (Muon, torch.optim.Muon, type("Subclass", (AdamW,), {}))
    leaves = [kind(make_params(MATRICES)) for kind in kinds]
    wrapped = [SwapOptimizer(leaf) for leaf in leaves]
    optimizers = [*leaves, *wrapped, ChainedOptimizer(leaves[:1])]
    assert all(isinstance(optimizer, torch.optim.Optimizer) for optimizer in optimizers)
    assert [is_swap_optimizer(o) for o in optimizers] == [0, 0, 0, 1, 1, 1, 0]
    assert [is_muon_optimizer(o) for o in optimizers] == [1, 1, 0, 1, 1, 0, 0]
