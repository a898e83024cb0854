"""List what `assert_parity` compares: values, gradients, buffers and optimizer state, by name."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hyper_parallel.testing.numerics.naming import named_tensors
from hyper_parallel.testing.numerics.tensors import is_held

# In the order of causes: wrong values give wrong gradients, and those a wrong state.
ROLES = ("value", "buffer", "gradient", "state")


class Key(NamedTuple):
    name: str
    role: str
    state_key: str = ""

    @property
    def subject(self) -> str:
        return f"the optimizer's {self.state_key}" if self.state_key else f"the {self.role}"


class Entry(NamedTuple):
    """`tensor` is None for a gradient or a state that does not exist."""

    key: Key
    tensor: Any
    owner: torch.Tensor


def leaf_optimizers(optimizer: Any) -> Iterator[torch.optim.Optimizer]:
    """The optimizers in a list or a chain, and this rank's part of a ZeRO optimizer."""
    if isinstance(optimizer, list | tuple):
        for part in optimizer:
            yield from leaf_optimizers(part)
    elif inner := getattr(optimizer, "optimizers", None) or getattr(optimizer, "optim", None):
        yield from leaf_optimizers(inner)
    elif isinstance(optimizer, torch.optim.Optimizer):
        yield optimizer
    else:
        raise TypeError(f"expected an optimizer or a list of them, got {type(optimizer).__name__}")


def _states(optimizer: Any) -> dict[int, dict[str, Any]]:
    """The state of each parameter, by its id. Wrappers bring theirs up to date in `state_dict`."""
    states = {}
    for leaf in leaf_optimizers(optimizer):
        saved = leaf.state_dict()
        for group, indexed in zip(leaf.param_groups, saved["param_groups"], strict=True):
            for parameter, index in zip(group["params"], indexed["params"], strict=True):
                states[id(parameter)] = saved["state"].get(index, {})
    return states


def list_entries(model: Any, optimizer: Any, like: list[Entry] | None = None) -> list[Entry]:
    """What this rank holds of `model`, in the order of its definition.

    With `like`, the optimizer's state is listed under the keys that it has there.
    """
    named = list(named_tensors(model))
    states = _states(optimizer)
    state_keys = defaultdict(list)
    for key, _, _ in like or ():
        if key.state_key:
            state_keys[key.name].append(key.state_key)
    buffers = {key.name for key, _, _ in like or () if key.role == "buffer"}
    entries = []
    for role, name, tensor in named:
        if not is_held(tensor):
            continue
        # A state dict has buffers among its values, and no gradients.
        role = "buffer" if name in buffers else role
        entries.append(Entry(Key(name, role), tensor, tensor))
        trainable = isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad
        if role == "value" and tensor.is_leaf and (trainable or tensor.grad is not None):
            entries.append(Entry(Key(name, "gradient"), tensor.grad, tensor))
        state = states.get(id(tensor))
        if state is None:
            continue
        for state_key in state if like is None else state_keys[name]:
            value = state.get(state_key)
            if isinstance(value, int | float):
                value = torch.tensor(value, dtype=torch.float64)
            if isinstance(value, torch.Tensor) or like is not None:
                entries.append(Entry(Key(name, "state", state_key), value, tensor))
    return entries
