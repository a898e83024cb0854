"""The engine that both optimizer families share, and what it asks of their adapters."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from hyper_parallel.core.optimizer.config import SwapOptimizerConfig
from hyper_parallel.core.optimizer.host_state import Fence, HostState
from hyper_parallel.core.optimizer.pager import Pager, Partition, Staged
from hyper_parallel.core.optimizer.partition import Item, partition
from hyper_parallel.core.optimizer.shards import (
    from_shard,
    is_distributed,
    local,
    placed_like,
)

Group = dict[str, Any]
State = dict[str, Any]
Work = tuple[Tensor, Tensor, State]  # A parameter, its gradient, and its state's local tensors.
Batch = list[tuple[Group, list[Work]]]
Active = dict[int, tuple[int, Tensor, Tensor]]  # By `id(param)`: group index, parameter, gradient.


class Adapter(ABC):
    """What is particular to one optimizer family."""

    keys: ClassVar[tuple[str, ...]]  # The state that has its parameter's shape.
    elementwise: ClassVar[bool]  # If so, the update takes local shards, or any range of them.

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def numel(self, param: Tensor) -> int:
        """The size by which `param`'s state is placed."""
        return local(param).numel()

    @abstractmethod
    def check(self, group: Group) -> None:
        """Refuse a group that cannot be updated, before anything changes."""

    @abstractmethod
    def new_state(self, param: Tensor, group: Group) -> State:
        """The state before a first update, with `None` for each tensor of zeros in `keys`."""

    @abstractmethod
    def update(self, batch: Batch) -> None:
        """Run the optimizer's own update."""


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
        for param in (p for group in self._optimizer.param_groups for p in group["params"]):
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
        self._swapped, self._pagers = swapped_states, pagers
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
                self._adapter.elementwise and entry.order.matches(local(entry.param)),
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
        self._refresh(active)
        resident: dict[int, list[Work]] = defaultdict(list)
        state = self._optimizer.state
        for param_id, (group, param, grad) in active.items():
            if is_distributed(param):
                active[param_id] = group, *self._operands(param, grad)
            if param_id not in self._swapped:
                tensors = {key: local(value) for key, value in state[param].items()}
                resident[group].append((*active[param_id][1:], tensors))
        self._update(resident)
        for pager in self._pagers:
            pager.run(active, partial(self._update_staged, active))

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

    def _refresh(self, active: Active) -> None:
        """Give each active parameter its state. See Note [The optimizer's state is the truth]."""
        state, groups = self._optimizer.state, self._optimizer.param_groups
        current = all(state.get(e.param) is e and e.is_current() for e in self._swapped.values())
        new = {}
        for param_id, (group, param, _) in active.items():
            if current and param_id in self._swapped:
                continue
            if not (entry := state.get(param)):
                new[param] = entry = self._adapter.new_state(param, groups[group])
            current = current and not self.swapped_keys(param, entry)
        if not current:
            state.update(self.adopt({**state, **new}))
            return
        for param, entry in new.items():
            state[param] = {key: self._resident(param, key, entry[key]) for key in entry}
        for entry in self._swapped.values():
            if entry.handed_out:
                entry.write_back()

    def _operands(self, param: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        if self._adapter.elementwise:
            return local(param), local(placed_like(param, grad))
        return param, grad

    def _update_staged(self, active: Active, pieces: list[Staged]) -> None:
        work: dict[int, list[Work]] = defaultdict(list)
        for param_id, owner, piece, state, _ in pieces:
            group, param, grad = active[param_id]
            if len(owner.pieces) > 1:
                cut = partial(owner.order.elements, start=piece.start, stop=piece.stop)
                param, grad, state = cut(param), cut(grad), dict(state)
                for key in state.keys() - owner.swapped:
                    if key in self._adapter.keys:
                        state[key] = cut(state[key])
                    elif key == "step" and piece.stop < owner.numel:
                        state[key] = state[key].clone()  # Only the last piece counts the step.
            work[group].append((param, grad, state))
        self._update(work)

    def _update(self, work: dict[int, list[Work]]) -> None:
        if work:
            groups = self._optimizer.param_groups
            self._adapter.update([(groups[index], work[index]) for index in work])
