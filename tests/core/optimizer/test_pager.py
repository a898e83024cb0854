"""Where the state is, how it travels, and that every wait is needed."""

import inspect
import re
import sys

import pytest
import torch
from torch.optim import AdamW
from torch.utils._python_dispatch import TorchDispatchMode

from hyper_parallel import Muon
from hyper_parallel.core.optimizer import host_state, pager
from tests.core.optimizer.helpers import (
    MATRICES,
    SHAPES,
    FailingUpdate,
    assert_same,
    make_params,
    params_of,
    set_grads,
    swapped,
    train,
    twins,
)

PACKING = pytest.mark.parametrize("packed", [True, False], ids=["packed", "unpacked"])


@pytest.mark.ranks(1)
@PACKING
@pytest.mark.parametrize("shapes", [[(512, 128)], [(1024,)] * 64, [(50_000,), (1111,), (9000,)]])
def test_two_partitions_during_a_step_and_none_between(world, shapes, packed):
    params = make_params(shapes, device=world.device)
    swap = swapped(AdamW(params, fused=True), swap_times=8, packed_swap=packed)
    set_grads(swap, 0)
    nbytes, counters = 2 * sum(param.nbytes for param in params), 512 * (len(params) + 1)
    with world.memory() as busy:
        swap.step()
        swap.step()
        swap.load_state_dict(swap.state_dict())
        swap.step()
    assert nbytes / 4 <= busy.peak_bytes <= 1.1 * nbytes / 4 + 2 * counters * (not params[0].is_cpu)

    swap = swapped(AdamW(params, fused=True), swap_times=8, packed_swap=packed)
    with world.memory() as idle:
        swap.step()
        torch.empty(nbytes, dtype=torch.uint8, device=world.device)  # Shows the level beneath it.
    assert idle.peak_bytes - nbytes <= (4 * len(params) if params[0].is_cpu else counters)


@pytest.mark.ranks(1)
def test_only_the_chosen_keys_of_large_states_leave_the_device(world):
    inner = AdamW(make_params([(99,), (100,), (5000,)], device=world.device))
    train(inner, steps=[0])
    swap = swapped(inner, min_numel=100, state_keys=["exp_avg_sq"])
    pinned = [[key for key in state if state[key].is_pinned()] for state in swap.state.values()]
    assert pinned == [[], ["exp_avg_sq"], ["exp_avg_sq"]]


@pytest.mark.ranks(1)
def test_a_state_dict_is_on_the_host_even_where_the_state_is_not(world):
    swap = swapped(AdamW(make_params([(3,), (5000,)], device=world.device)))
    train(swap, steps=[0])
    with world.memory() as memory:
        saved = swap.state_dict()
    assert memory.peak_bytes <= sum(state["step"].nbytes for state in saved["state"].values())


class Transfers(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device, self.order, self.streams = device, "", set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default and args[0].is_pinned() != args[1].is_pinned():
            self.order += ">" if args[0].is_pinned() else "<"
            self.streams.add(torch.get_device_module(self.device).current_stream())
        elif func is torch.ops.aten._fused_adamw_.default:
            self.order += "u"
        return func(*args, **kwargs or {})


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("packed", "skip", "order"),
    [
        (True, (), "<<u><u>u>"),
        (True, (1, 2, 3), "<<u>u>"),
        (False, (), "<<<<<<<<u>>>><<<<u>>>>u>>>>"),
        (False, (1, 2, 3), "<<<<<<u>>u>>>>"),
    ],
)
def test_the_next_partition_is_fetched_before_each_update(world, packed, skip, order):
    params = make_params([(64,)] * 6, device=world.device)
    swap = swapped(AdamW(params, fused=True), swap_times=3, packed_swap=packed)
    train(swap, steps=[0])
    set_grads(swap, 1, skip)
    with Transfers(world.device) as transfers:
        swap.step()
    assert transfers.order == order
    assert len(transfers.streams - {torch.get_device_module(world.device).current_stream()}) == 2


@pytest.mark.ranks(1)
def test_one_transfer_per_dtype(world):
    dtypes = (torch.float32, torch.bfloat16) * 3
    params = [make_params([(65,)], dtype, world.device)[0] for dtype in dtypes]
    swap = swapped(AdamW(params, amsgrad=True), swap_times=1)
    train(swap, steps=[0])
    with Transfers(world.device) as transfers:
        swap.step()
    assert transfers.order == "<<>>"


@pytest.mark.ranks(1, sanitize=True)
@PACKING
@pytest.mark.parametrize(("kind", "shapes"), [(AdamW, SHAPES), (Muon, MATRICES)])
def test_no_race_in_a_whole_life(world, kind, shapes, packed):
    plain, swap = twins(kind, shapes, world.device, {"packed_swap": packed, "swap_times": 3})
    train(plain, swap, steps=[0], skip={0})
    train(plain, swap, steps=[1])
    swap.load_state_dict(swap.state_dict())
    train(plain, swap, steps=[2], skip={2})
    for optimizer in (plain, swap):
        for state in optimizer.state.values():
            state[list(state)[-1]].mul_(2)
        optimizer.step()
    assert_same(plain, swap)


def exercise_every_wait(world):
    swap = swapped(AdamW(make_params([(64,)] * 4, device=world.device)), swap_times=4)
    params = params_of(swap)
    set_grads(swap, 0)
    swap.step()
    swap.step()
    swap.state_dict()
    swap.step()
    swap.state[params[0]]["exp_avg"].sum()
    with pytest.raises(torch.OutOfMemoryError), FailingUpdate(range(9, 99)):
        swap.step()
    for param in params:
        swap.state[param]["exp_avg"].zero_()


def lines_that_wait():
    for module in (pager, host_state):
        for number, line in enumerate(inspect.getsource(module).splitlines(), 1):
            if re.search(r"\.(wait_event|wait_stream|synchronize)\(|fence\.wait\(", line):
                name = f"{module.__name__.rpartition('.')[2]}: {line.split('#')[0].strip()}"
                yield pytest.param(module.__file__, number, id=name)


def skip_waits_from(monkeypatch, file, line):
    def unless_called_there(wait):
        def call(*args):
            caller = sys._getframe(1)
            if (caller.f_code.co_filename, caller.f_lineno) != (file, line):
                wait(*args)

        return call

    for owner, name in (
        (torch.cpu.Stream, "wait_event"),
        (torch.cpu.Event, "synchronize"),
        (pager.device, "synchronize"),
        (host_state.Fence, "wait"),
    ):
        monkeypatch.setattr(owner, name, unless_called_there(getattr(owner, name)))


@pytest.mark.ranks(1, sanitize=True)
def test_no_race_with_every_wait(world):
    exercise_every_wait(world)


@pytest.mark.ranks(1, sanitize=True, expect="race", backends=["fake"])
@pytest.mark.parametrize(("file", "line"), list(lines_that_wait()))
def test_removing_any_one_wait_is_a_race(world, monkeypatch, file, line):
    skip_waits_from(monkeypatch, file, line)
    exercise_every_wait(world)
