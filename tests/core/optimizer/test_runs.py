"""Runs keep the update's temporaries small, its bits the same, and a failed step harmless."""

import contextlib
import copy
import signal
import sys
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import Adam, AdamW
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.core.optimizer.helpers import (
    IMPLEMENTATIONS,
    FailingUpdate,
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


@pytest.mark.ranks(1)
@pytest.mark.parametrize("shapes", [[(512, 128)], [(8, 64)] * 128, [(50_000,), (1111,), (9000,)]])
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (AdamW, {}),
        (AdamW, {"foreach": True}),
        (Adam, {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    ],
    ids=["default", "foreach", "all options"],
)
def test_the_memory_bound_covers_the_temporaries(world, shapes, kind, arguments):
    params = make_params(shapes, device=world.device)
    swap = swapped(kind(params, **arguments), swap_times=4)
    set_grads(swap, 0)
    with world.memory() as memory:
        swap.step()
    nbytes = (2 + ("amsgrad" in arguments)) * sum(param.nbytes for param in params)
    assert nbytes / 2 <= memory.peak_bytes <= 1.1 * nbytes / 2


@given(
    shapes=st.lists(st.sampled_from([(64,), (8, 8), (16, 8), (100,), (9001,)]), max_size=12),
    skips=st.lists(st.sets(st.integers(0, 11), max_size=2), min_size=2, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.complex64]),
    kind=st.sampled_from([Adam, AdamW]),
    arguments=st.fixed_dictionaries(
        dict.fromkeys(("amsgrad", "maximize", "foreach"), st.booleans())
    ),
    swap_times=st.integers(1, 3),
)
def test_joined_and_cut_runs_are_bit_identical(shapes, skips, dtype, kind, arguments, swap_times):
    plain, inner = (
        kind(make_params([(8, 8), *shapes], dtype), weight_decay=0.3, eps=1e-4, **arguments)
        for _ in range(2)
    )
    swap = swapped(inner, swap_times=swap_times)
    for step, skip in enumerate(skips):
        train(plain, swap, steps=[step], skip=skip)
    assert_same(plain, swap)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_several_threads_round_alike(dtype, implementation, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    plain, inner = (
        Adam(make_params([(100_003,), (70_054,)], dtype), weight_decay=0.3, **implementation)
        for _ in range(2)
    )
    swap = swapped(inner, swap_times=2)
    assert_train_alike(plain, swap, steps=range(2))


def test_packed_neighbours_share_an_update():
    def operations(packed):
        swap = swapped(AdamW(make_params([(64,)] * 40)), swap_times=2, packed_swap=packed)
        with FailingUpdate(()) as counter:
            train(swap, steps=[0])
        return len(counter.names)

    assert operations(True) < operations(False) / 2


@pytest.mark.parametrize("amsgrad", [False, True])
def test_a_long_tensor_takes_one_update_in_each_partition(amsgrad):
    plain, swap = twins(shapes=[(300, 200)], config={"swap_times": 2}, amsgrad=amsgrad)
    train(plain, steps=[0])
    set_grads(swap, 0)
    with FailingUpdate(()) as seen:
        swap.step()
    assert seen.names.count("lerp_") == 2 < seen.names.count("addcdiv_")
    assert_train_alike(plain, swap)


def test_options_changed_between_steps_take_effect():
    plain, swap = twins(shapes=[(64,), (64,), (9000,)])
    for step, change in enumerate([{}, {"foreach": True}, {"maximize": True, "weight_decay": 0}]):
        for optimizer in (plain, swap):
            optimizer.param_groups[0].update(change)
        train(plain, swap, steps=[step])
    assert_same(plain, swap)


def by_parameter(optimizer):
    state = copy.deepcopy(optimizer.state_dict()["state"])
    return [(param.detach().clone(), state[i]) for i, param in enumerate(params_of(optimizer))]


def same(one, other):
    return all(map(torch.equal, tree_leaves(one), tree_leaves(other)))


def failed_steps(arguments, config, turns):
    """For each operation: an optimizer whose second step failed there, and the two fair ends."""
    shapes = [(64,), (64,), (33,), (35,), (4500,), (70,)]
    plain, swap = twins(shapes=shapes, config={"swap_times": 2, **config}, **arguments)
    train(plain, swap, steps=[0])
    before, saved = by_parameter(plain), swap.state_dict()
    train(plain, steps=[1])
    set_grads(swap, 1)
    with FailingUpdate(()) as counter:
        swap.step()
    for turn in range(len(counter.names)):
        swap.load_state_dict(saved)
        set_grads(swap, 1)
        for param, (value, _) in zip(params_of(swap), before, strict=True):
            param.detach().copy_(value)
        with pytest.raises(torch.OutOfMemoryError), FailingUpdate(turns(turn)):
            swap.step()
        yield swap, before, by_parameter(plain)


FAILURES = pytest.mark.parametrize(
    ("arguments", "config"),
    [*((each, {}) for each in IMPLEMENTATIONS), ({}, {"state_keys": ["exp_avg"]})],
    ids=str,
)


@FAILURES
def test_a_failure_leaves_each_parameter_wholly_before_or_after_the_step(arguments, config):
    for swap, before, after in failed_steps(arguments, config, lambda turn: {turn}):
        for left, old, new in zip(by_parameter(swap), before, after, strict=True):
            assert same(left, old) or same(left, new)


@FAILURES
def test_after_a_lasting_failure_the_next_step_does_what_is_left(arguments, config):
    for swap, _, after in failed_steps(arguments, config, lambda turn: range(turn, sys.maxsize)):
        for param in params_of(swap):
            if swap.state[param]["step"] == 2:
                param.grad = None
        swap.step()
        assert_identical(by_parameter(swap), after)


def test_a_bad_option_can_be_corrected_and_the_step_repeated():
    plain, swap = trained_twins()
    swap.param_groups[0]["eps"] = None
    with pytest.raises(TypeError):
        swap.step()
    assert_identical(swap.state_dict()["state"], plain.state_dict()["state"])
    swap.param_groups[0]["eps"] = plain.param_groups[0]["eps"]
    swap.step()
    plain.step()
    assert_train_alike(plain, swap)


def test_ctrl_c_waits_for_the_end_of_the_step():
    class Interrupting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.addcdiv_.default:
                signal.raise_signal(signal.SIGINT)
            return func(*args, **kwargs or {})

    plain, swap = trained_twins()
    plain.step()
    with contextlib.ExitStack() as stack:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGINT, previous)
        with pytest.raises(KeyboardInterrupt), Interrupting():
            swap.step()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same(plain, swap)
