"""The tensors inside a module's arguments and results."""

import copy
import dataclasses
import types
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

_LEAVES = (type(None), int, float, str, bytes, type, nn.Module, types.ModuleType)
_OBJECT_DEPTH = 4  # A result may refer to the rest of the program; do not walk all of it.


def map_tensors(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with its tensors converted. A container is copied only if something in it changes."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, tuple):
        items = [map_tensors(convert, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    entries: Any
    if isinstance(value, dict | list | MutableMapping):
        entries = enumerate(value) if isinstance(value, list) else value.items()
        assign = type(value).__setitem__
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        entries = [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
        assign = object.__setattr__  # Frozen ones too.
    else:
        return value
    result = value
    for key, old in entries:
        new = map_tensors(convert, old)
        if new is not old:
            result = copy.copy(value) if result is value else result
            assign(result, key, new)
    return result


def find_tensors(value: Any) -> list[Tensor]:
    """The tensors in containers, and in the attributes of other objects such as distributions."""
    if isinstance(value, Tensor):
        return [value]
    tensors = []
    seen = set()
    stack = [(value, 0)]
    while stack:
        value, depth = stack.pop()
        if isinstance(value, _LEAVES) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, tuple | list | set | frozenset):
            stack += [(item, depth) for item in value]
        elif isinstance(value, Mapping):
            stack += [(item, depth) for item in value.values()]
        elif depth < _OBJECT_DEPTH:
            slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
            stack += [
                (item, depth + 1) for item in (*getattr(value, "__dict__", {}).values(), *slots)
            ]
    return tensors
