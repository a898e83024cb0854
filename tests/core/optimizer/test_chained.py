import copy

import pytest
import torch
from torch.optim import AdamW

from hyper_parallel import ChainedOptimizer, Muon
from tests.core.optimizer.helpers import (
    MATRICES,
    assert_identical,
    assert_same,
    assert_train_alike,
    make_params,
    params_of,
    set_grads,
    swapped,
    train,
)


def chain(wrap=lambda leaf: leaf):
    leaves = [Muon(make_params(MATRICES), lr=0.1), AdamW(make_params(), lr=0.01)]
    return ChainedOptimizer(map(wrap, leaves))


def test_it_steps_and_schedules_as_its_leaves_would():
    joined, apart = chain(swapped), chain()
    schedulers = [
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for optimizer in (joined, *apart.optimizers)
    ]
    for step in range(3):
        assert joined.step(lambda step=step: set_grads(joined, step) or "loss") == "loss"
        set_grads(apart, step)
        for leaf in apart.optimizers:
            leaf.step()
        for scheduler in schedulers:
            scheduler.step()
    for ours, theirs in zip(joined.optimizers, apart.optimizers, strict=True):
        assert_same(theirs, ours)
    joined.zero_grad()
    assert all(param.grad is None for param in params_of(joined))


def test_state_is_that_of_the_leaves():
    joined = chain()
    first, last = params_of(joined)[0], params_of(joined)[-1]
    assert not joined.state
    assert joined.state.get(last) is None
    assert joined.state[last] is joined.optimizers[1].state[last]
    train(joined)
    assert len(joined.state) == len(list(joined.state)) == len(params_of(joined))
    assert list(joined.state.get(first)) == ["momentum_buffer"]
    with pytest.raises(KeyError):
        joined.state[torch.ones(1)]


def test_resuming_between_swapped_and_plain_leaves():
    plain, swap = chain(), chain(swapped)
    train(plain, swap, skip={1})
    saved = swap.state_dict()
    assert [group["params"] for group in saved["param_groups"]] == [[*range(5)], [*range(5, 12)]]
    resumed = copy.deepcopy(plain)
    resumed.optimizers[1].state.clear()
    resumed.load_state_dict(saved)
    swap.load_state_dict(plain.state_dict())
    train(plain, swap, resumed)
    assert_same(plain, swap)
    assert_identical(params_of(resumed), params_of(plain))


@pytest.mark.parametrize("wrap", [swapped, lambda leaf: leaf], ids=["swapped", "plain"])
def test_a_load_that_the_last_leaf_refuses_is_undone_in_the_first(wrap):
    plain, joined = chain(), ChainedOptimizer([chain(wrap)])
    train(plain, joined)
    saved = copy.deepcopy(joined.state_dict())
    del saved["param_groups"][1]["betas"]
    train(plain, joined)
    with pytest.raises(ValueError, match="betas"):
        joined.load_state_dict(saved)
    assert_train_alike(plain, joined)


def test_groups_may_be_assigned_and_added_state_is_saved():
    joined, resumed = chain(swapped), chain(swapped)
    joined.param_groups = [group | {"lr": 0.5} for group in joined.param_groups]
    joined.optimizers[1].state["epoch"] = 3
    resumed.load_state_dict(joined.state_dict())
    assert [leaf.param_groups[0]["lr"] for leaf in resumed.optimizers] == [0.5, 0.5]
    assert resumed.state["epoch"] == 3
    with pytest.raises(ValueError, match="2 groups, not 0"):
        joined.param_groups = []


def test_bad_chains():
    params = make_params(MATRICES)
    with pytest.raises(ValueError, match="at least one"):
        ChainedOptimizer([])
    with pytest.raises(TypeError, match=r"optimizers\[0\] is a Parameter"):
        ChainedOptimizer(params)
    with pytest.raises(ValueError, match="0 and 1 would both update"):
        ChainedOptimizer([Muon(params), AdamW(params[-1:])])
    with pytest.raises(ValueError, match=r"optimizers\[i\].add_param_group"):
        chain().add_param_group({"params": params})
