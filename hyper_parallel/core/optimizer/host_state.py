"""One parameter's state while it lives on the host."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_parallel.core import device
from hyper_parallel.core.optimizer.config import ADAM_KEYS, MUON_KEYS
from hyper_parallel.core.optimizer.memory_order import MemoryOrder
from hyper_parallel.core.shards import from_shard, local

# A trainer may keep notes of its own beside these, and change them without a new layout.
UPDATED_KEYS = ("step", *ADAM_KEYS, *MUON_KEYS)


class Fence:
    """The end of the latest write-back. The host passes it before it touches swapped state."""

    event: device.Event = None

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()
            self.event = None


class Piece(NamedTuple):
    """The part of a parameter that one partition updates, and its flat host memory by key."""

    start: int
    stop: int
    host: dict[str, Tensor]


# Ahead of `dict`, this routes `get`, `items`, `update` and the rest through the item methods.
_MappingMethods: Any = MutableMapping


class HostState(_MappingMethods, dict[str, Any]):
    """What `optimizer.state[param]` holds: an ordinary dict to whoever reads or writes it.

    Reading a swapped key waits for the transfers and gives a view of pinned memory. A parameter
    cut across partitions has no such view, because each partition's memory is one block. Its
    pieces are joined when read, and `write_back` carries any edit to them before the next step.
    """

    def __init__(
        self, param: Tensor, values: Mapping[str, Any], swapped: tuple[str, ...], fence: Fence
    ) -> None:
        # `None` stands for a swapped tensor that nobody has asked for.
        dict.__init__(self, {**values, **dict.fromkeys(swapped)})
        self.param, self.swapped, self.fence = param, swapped, fence
        shard = local(param)
        self.order, self.numel = MemoryOrder(shard), shard.numel()
        self.dtype, self.device = shard.dtype, shard.device
        self.pieces: list[Piece] = []
        self.reassigned = self.handed_out = self.cuttable = False
        self.updated = self.decayed = 0  # See Note [Unfinished steps].

    def is_current(self) -> bool:
        """Whether the pieces still describe this state and its parameter."""
        return not self.reassigned and local(self.param).stride() == self.order.strides

    def fill(self, key: str, value: Tensor | None) -> None:
        """Copy the local tensor `value` into host memory. `None` stands for zeros."""
        for start, stop, host in self.pieces:
            if value is None:
                host[key].zero_()
            elif len(self.pieces) == 1:
                self.order.unflatten(host[key]).copy_(value)
            else:
                host[key].copy_(self.order.elements(value, start, stop))

    def write_back(self) -> None:
        """Take in the tensors that readers got, unless they are views, and forget them."""
        for key in self.swapped:
            if (given := dict.__getitem__(self, key)) is not None:
                if local(given).data_ptr() != self.pieces[0].host[key].data_ptr():
                    self.fill(key, local(given))
                dict.__setitem__(self, key, None)
        self.handed_out = False

    def copy_of(self, key: str) -> Tensor:
        """A copy, on the host, of a swapped tensor."""
        self.fence.wait()
        if (given := dict.__getitem__(self, key)) is not None:
            return _host_copy(given)
        return self._join(key, device.host_empty(self.numel, self.dtype, self.device))

    def _join(self, key: str, flat: Tensor) -> Tensor:
        for start, stop, host in self.pieces:
            flat[start:stop].copy_(host[key])
        return from_shard(self.param, self.order.unflatten(flat))

    def __getitem__(self, key: str) -> Any:
        value = dict.__getitem__(self, key)
        if key not in self.swapped:
            return value
        self.fence.wait()
        if value is None:
            if len(self.pieces) == 1:
                value = from_shard(self.param, self.order.unflatten(self.pieces[0].host[key]))
            else:
                value = self._join(key, device.pinned_empty(self.numel, self.dtype, self.device))
            dict.__setitem__(self, key, value)
            self.handed_out = True
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        self.reassigned |= key in UPDATED_KEYS and dict.get(self, key) is not value
        dict.__setitem__(self, key, value)

    def __delitem__(self, key: str) -> None:
        dict.__delitem__(self, key)
        self.reassigned = True

    def __ior__(self, other: Any) -> "HostState":  # type: ignore[misc]
        self.update(other)
        return self

    # Overriding this also makes `dict(state)` and `{**state}` go through `__getitem__`.
    def __iter__(self) -> Iterator[str]:
        return dict.__iter__(self)

    __len__ = dict.__len__
    __contains__ = dict.__contains__

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        # `torch.load` refuses to call `dict`, but takes its ordered kind.
        return OrderedDict, (), None, None, iter(snapshot(self).items())


def _host_copy(tensor: Tensor) -> Tensor:
    shard = local(tensor)
    flat = device.host_empty(shard.numel(), shard.dtype, shard.device)
    return from_shard(tensor, MemoryOrder(shard).unflatten(flat).copy_(shard))


@torch.no_grad()
def snapshot(state: Mapping[str, Any]) -> dict[str, Any]:
    """A plain copy that no later step changes.

    State that is not swapped goes to the host too: torch's `set_optimizer_state_dict` refuses a
    state dict that is spread over two devices.
    """

    def copy(key: str) -> Any:
        if isinstance(state, HostState) and key in state.swapped:
            return state.copy_of(key)
        return _host_copy(state[key]) if key in ADAM_KEYS + MUON_KEYS else cloned(state[key])

    return {key: copy(key) for key in state}


def cloned(value: Any) -> Any:
    if isinstance(value, Mapping):
        return snapshot(value)
    return value.clone() if isinstance(value, Tensor) else value
