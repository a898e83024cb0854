import copy
import io

import pytest
import torch
from torch.optim import AdamW

from hyper_parallel import Muon
from hyper_parallel.core import device
from tests.core.optimizer.helpers import (
    MATRICES,
    assert_identical,
    assert_same,
    assert_train_alike,
    make_params,
    params_of,
    swapped,
    train,
    trained_twins,
    twins,
)


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_later_steps_change_neither_a_saved_nor_a_loaded_dict():
    _, swap = twins()
    train(swap)
    saved = swap.state_dict()
    before = copy.deepcopy(saved["state"])
    train(swap)
    swap.load_state_dict(saved)
    train(swap)
    assert_identical(saved["state"], before)
    assert {type(entry) for entry in saved["state"].values()} == {dict}


@pytest.mark.parametrize(
    ("kind", "arguments"), [(AdamW, {"amsgrad": True}), (AdamW, {"fused": True}), (Muon, {})]
)
def test_resuming_through_plain_and_other_partitions_is_bit_identical(kind, arguments):
    plain, current = twins(kind, MATRICES, lr=0.05, **arguments)
    for step, swap_times in enumerate([None, 2, 9]):
        train(plain, current, steps=[step], skip={step})
        saved = through_a_file(current.state_dict())
        current = kind(params_of(current), **arguments)
        if swap_times:
            current = swapped(current, swap_times=swap_times)
        current.load_state_dict(saved)
    assert_train_alike(plain, current)


def test_the_wrapped_optimizer_still_saves_and_loads():
    plain, swap = trained_twins()
    saved = through_a_file(swap.optimizer.state_dict())
    train(swap)
    swap.optimizer.load_state_dict(saved)
    for ours, theirs in zip(params_of(swap), params_of(plain), strict=True):
        ours.detach().copy_(theirs)
    assert_train_alike(plain, swap)


def test_old_checkpoints_with_other_dtypes_and_strides_load():
    plain, swap = trained_twins(shapes=[(40, 30), (3, 2)], fused=True)
    saved = copy.deepcopy(plain.state_dict())
    del saved["param_groups"][0]["maximize"]
    for entry in saved["state"].values():
        entry["step"] = int(entry["step"])
        entry["exp_avg"] = entry["exp_avg"].double().T.contiguous().T
    swap.load_state_dict(saved)
    assert_train_alike(plain, swap)


def test_an_empty_state_resets_it():
    plain, swap = twins()
    empty = swap.state_dict()
    train(plain, swap)
    for optimizer in (plain, swap):
        optimizer.load_state_dict(empty)
    assert_train_alike(plain, swap)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved["param_groups"].append({"params": []}), "number of parameter groups"),
        (lambda saved: saved["param_groups"][0].pop("betas"), "not saved by AdamW"),
        (lambda saved: saved["state"][6].pop("exp_avg_sq"), "parameter 6 of group 0 lacks"),
        (lambda saved: saved["state"][6].update(exp_avg=torch.ones(1)), r"shape \[1\]"),
        (lambda saved: saved["state"][6].update(exp_avg=None), "NoneType"),
    ],
)
def test_a_refused_load_loses_nothing(spoil, message):
    plain, swap = trained_twins()
    saved = swap.state_dict()
    saved["param_groups"][0]["lr"] = 7.0
    spoil(saved)
    train(plain, swap)
    with pytest.raises(ValueError, match=message):
        swap.load_state_dict(saved)
    assert_train_alike(plain, swap)


def test_running_out_of_host_memory_in_a_load_loses_nothing(monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    plain, swap = trained_twins()
    saved = swap.state_dict()
    train(plain, swap)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(device, "pinned_empty", refuse)
        swap.load_state_dict(saved)
    assert_train_alike(plain, swap)


def test_a_deep_copy_trains_on_its_own():
    plain, swap = AdamW(make_params()), swapped(AdamW(make_params()))
    train(plain, swap)
    clone = copy.deepcopy(swap)
    train(plain, clone, swap)
    assert_identical(params_of(clone), params_of(plain))
    assert_identical(clone.state_dict()["state"], plain.state_dict()["state"])
    assert_same(plain, swap)


def test_amsgrad_may_be_switched_on_with_its_state():
    plain, swap = trained_twins()
    for optimizer in (plain, swap):
        optimizer.param_groups[0]["amsgrad"] = True
        for param, state in optimizer.state.items():
            state["max_exp_avg_sq"] = torch.ones_like(param)
    assert_train_alike(plain, swap)


def test_what_a_trainer_adds_to_the_state_is_kept():
    (plain, swap), (_, resumed) = twins(), twins()
    train(plain, swap)
    for optimizer in (plain, swap):
        optimizer.state["epoch"] = 3
        optimizer.state[params_of(optimizer)[2]]["seen"] = torch.ones(2)
    train(plain, swap)
    resumed.load_state_dict(swap.state_dict())
    assert_identical(resumed.state_dict()["state"], plain.state_dict()["state"])
