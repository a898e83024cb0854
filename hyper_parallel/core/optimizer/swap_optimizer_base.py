"""The engine that both optimizer families share."""

import signal
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from hyper_parallel.core.optimizer.adapter import Active, Adapter, ElementwiseAdapter, State, Work
from hyper_parallel.core.optimizer.config import SwapOptimizerConfig
from hyper_parallel.core.optimizer.host_state import Fence, HostState
from hyper_parallel.core.optimizer.pager import Pager, Partition, Staged, Visit
from hyper_parallel.core.optimizer.partition import Item, partition
from hyper_parallel.core.optimizer.scratch import plan_runs
from hyper_parallel.core.shards import from_shard, is_distributed, local, placed_like


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Hold Ctrl-C back: it could fall between a kernel and the note that it has run."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])


class SwapEngine:
    """Keeps an optimizer's state on the host, and steps it one partition at a time.

    Note [The optimizer's state is the truth]
    The layout is made for the state that exists. Whenever `optimizer.state` holds something else,
    because a parameter got its first gradient or the user replaced a tensor, it is made anew.
    """

    def __init__(self, adapter: Adapter, config: SwapOptimizerConfig) -> None:
        self._adapter, self._optimizer, self._config = adapter, adapter.optimizer, config
        self._keys = adapter.keys if config.state_keys is None else tuple(config.state_keys)
        if foreign := [key for key in self._keys if key not in adapter.keys]:
            raise ValueError(
                f"{type(self._optimizer).__name__} does not own the state_keys {foreign}; "
                f"its keys are {list(adapter.keys)}"
            )
        self._swapped: dict[int, HostState] = {}
        self._pagers: list[Pager] = []
        self._elementwise = isinstance(adapter, ElementwiseAdapter)
        self._active: Active = {}  # Filled only during a step.
        self._plans: dict[Pager, list[Visit]] = {}
        self._planned_for: object = None
        for group in self._optimizer.param_groups:
            adapter.check(group)
        self._optimizer.state.update(self.adopt(self._optimizer.state))

    def swapped_keys(self, param: Tensor, state: Iterable[str]) -> tuple[str, ...]:
        if self._adapter.numel(param) < max(1, self._config.min_numel):
            return ()
        return tuple(key for key in state if key in self._keys)

    @torch.no_grad()
    def adopt(self, states: Mapping[Tensor, State]) -> dict[Tensor, State]:
        """Copy `states` into a new layout, and return what `optimizer.state` must now hold."""
        adopted: dict[Tensor, State] = {}
        fences: dict[torch.device, Fence] = defaultdict(Fence)
        by_device: dict[torch.device, list[HostState]] = defaultdict(list)
        for group, param in ((g, p) for g in self._optimizer.param_groups for p in g["params"]):
            if not (state := states.get(param)) or param in adopted:
                continue
            swapped = self.swapped_keys(param, state)
            adopted[param] = {
                key: None if key in swapped else self._resident(param, key, state[key])
                for key in state
            }
            if swapped:
                target = local(param).device
                adopted[param] = entry = HostState(param, adopted[param], swapped, fences[target])
                entry.cuttable = entry.order.is_dense and self._adapter.can_cut(group, local(param))
                if isinstance(state, HostState) and state.is_current():
                    entry.updated, entry.decayed = state.updated, state.decayed
                by_device[target].append(entry)

        pagers = [
            Pager(target, self._partitions(entries), fences[target], self._config.packed_swap)
            for target, entries in by_device.items()
        ]
        swapped_states = {id(e.param): e for entries in by_device.values() for e in entries}
        for entry in swapped_states.values():
            for key in entry.swapped:
                value = states[entry.param][key]
                entry.fill(key, None if value is None else local(placed_like(entry.param, value)))
        self._swapped, self._pagers, self._plans = swapped_states, pagers, {}
        return adopted

    def _resident(self, param: Tensor, key: str, value: Any) -> Any:
        """State that is not swapped, on `param`'s device and in its memory order."""
        if key not in self._adapter.keys:
            return value
        shard = local(param)
        if value is None:
            return from_shard(param, torch.zeros_like(shard))
        value = local(placed_like(param, value))
        wanted = shard.device, shard.dtype, shard.stride()
        if (value.device, value.dtype, value.stride()) != wanted:
            value = torch.empty_like(shard).copy_(value)
        return from_shard(param, value)

    def _partitions(self, entries: list[HostState]) -> list[Partition]:
        items = [
            Item(
                self._adapter.numel(entry.param),
                entry.dtype.itemsize * len(entry.swapped),
                entry.cuttable,
            )
            for entry in entries
        ]
        return [
            Partition(
                [
                    (entries[index], start, stop if items[index].cuttable else entries[index].numel)
                    for index, start, stop in spans
                ],
                entries[0].device,
            )
            for spans in partition(items, self._config.swap_times)
        ]

    @torch.no_grad()
    def step(self) -> None:
        active = self._gather()
        resident = self._refresh(active)
        if self._elementwise:
            for param_id, (group, param, grad) in active.items():
                if type(param) is not Parameter and is_distributed(param):
                    active[param_id] = group, local(param), local(placed_like(param, grad))
        self._drop_stale_plans(active)
        self._active = active
        try:
            # Other updates may wait for a peer, and that must stay interruptible.
            with _interrupt_deferred() if self._elementwise else nullcontext():
                for pager in self._pagers:
                    if pager.has_any(active):
                        self._page(pager)
                self._update(resident)
        finally:
            self._active = {}

    def _gather(self) -> Active:
        """The parameters that have a gradient. Raises what the update would raise half way."""
        active: Active = {}
        for index, group in enumerate(self._optimizer.param_groups):
            self._adapter.check(group)
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                if grad.is_sparse:
                    name = type(self._optimizer).__name__
                    raise RuntimeError(f"{name} does not support sparse gradients")
                if id(param) in active:
                    raise ValueError(
                        f"parameter group {index} lists a parameter of shape {list(param.shape)} "
                        "twice; list tied weights once"
                    )
                active[id(param)] = index, param, grad
        return active

    def _refresh(self, active: Active) -> dict[int, State]:
        """Give each active parameter its state, and return that of those which are not swapped.

        See Note [The optimizer's state is the truth].
        """
        state, groups = self._optimizer.state, self._optimizer.param_groups
        # By id, since hashing a tensor is a Python call.
        entries = dict(zip(map(id, state), state.values(), strict=True))
        current = True
        for param_id, host_state in self._swapped.items():
            if entries.get(param_id) is not host_state or not host_state.is_current():
                current = False
            elif host_state.handed_out:
                host_state.write_back()
        others = [param_id for param_id in active if not current or param_id not in self._swapped]
        new = {}
        for param_id in others:
            group, param, _ = active[param_id]
            if not (entry := entries.get(param_id)):
                new[param] = entry = self._adapter.new_state(param, groups[group])
            current = current and not self.swapped_keys(param, entry)
        if current:
            for param, entry in new.items():
                state[param] = {key: self._resident(param, key, entry[key]) for key in entry}
        else:
            state.update(self.adopt({**state, **new}))
        return {
            param_id: {key: local(value) for key, value in state[active[param_id][1]].items()}
            for param_id in others
            if param_id not in self._swapped
        }

    def _drop_stale_plans(self, active: Active) -> None:
        """Plans depend on which parameters take part, and on the groups' switches."""
        switches = [
            [(name, value) for name, value in group.items() if value is True or value is None]
            + [len(group["params"]), isinstance(group["lr"], Tensor), not group["weight_decay"]]
            for group in self._optimizer.param_groups
        ]
        if (situation := (list(active), switches)) != self._planned_for:
            self._plans, self._planned_for = {}, situation

    def _page(self, pager: Pager) -> None:
        with pager.staging() as buffers:
            # A plan is kept only if it is for whole steps, and on buffers that are kept too.
            visits = self._plans.pop(pager, None)
            reusable = visits is not None or not self._unfinished()
            try:
                visits = visits or self._plan(pager, buffers, self._active)
                pager.run(visits)
            except BaseException as error:
                if isinstance(error, torch.OutOfMemoryError):
                    traceback.clear_frames(error.__traceback__)  # They hold the temporaries.
                # See Note [Unfinished steps]. If this fails too, the next step does it.
                with suppress(Exception):
                    if rest := self._plan(pager, buffers, self._unfinished()):
                        pager.run(rest)
                raise
        if reusable:
            self._plans[pager] = visits

    def _unfinished(self) -> Active:
        begun = (i for i, entry in self._swapped.items() if entry.updated or entry.decayed)
        return {param_id: self._active[param_id] for param_id in begun if param_id in self._active}

    def _plan(self, pager: Pager, buffers: Tensor, active: Active) -> list[Visit]:
        def update_of(pieces: list[Staged]) -> Callable[[], None]:
            if isinstance(self._adapter, ElementwiseAdapter):
                packed = self._config.packed_swap
                runs = plan_runs(self._adapter, pieces, active, pager.nbytes, packed)
                return partial(self._update_in_runs, runs)
            return partial(self._update, {piece.param_id: piece.state for piece in pieces})

        return [(moves, update_of(pieces)) for moves, pieces in pager.stage(buffers, active)]

    def _update_in_runs(self, runs: list[Callable[[Active], None]]) -> None:
        for run in runs:
            run(self._active)

    def _update(self, states: dict[int, State]) -> None:
        """Update whole parameters, given their state by `id(param)`, in one call."""
        by_group = defaultdict(list)
        for param_id, state in states.items():
            index, param, grad = self._active[param_id]
            by_group[index].append((param, grad, state))
        batch = []
        for index, members in by_group.items():
            params, grads, own = zip(*members, strict=True)
            group = self._optimizer.param_groups[index]
            batch.append(Work(group, list(params), list(grads), self._adapter.by_key(own)))
        if batch:
            self._adapter.update(batch)
