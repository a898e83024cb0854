"""The names under which a tied weight's optimizer state is saved.

torch keeps it under the first name that the model has for the weight, and a rank's model may have
only a later one. Importing this module makes torch's flattened state use, on every rank, the first
name that `split_layers` saw, so that it loads under any layout.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from hyper_parallel.core._torch import rename_flat_optimizer_state
from hyper_parallel.core.pipeline.layers import NAMES

FIRST_NAMES = "_pipeline_first_names"

State = Mapping[str, Any]


def note_first_names(layers: Iterable[nn.Module]) -> None:
    """Note on each later user of a weight its name in the first. `layers` are labelled."""
    first_names: dict[int, str] = {}
    for layer in (layer for layer in layers if NAMES in vars(layer)):
        for path, module in layer.named_modules(prefix=vars(layer)[NAMES][0]):
            vars(module).pop(FIRST_NAMES, None)
            for attribute, weight in module.named_parameters(recurse=False):
                name = f"{path}.{attribute}"
                if (first := first_names.setdefault(id(weight), name)) != name:
                    vars(module).setdefault(FIRST_NAMES, {})[attribute] = first


def under_every_name(model: nn.Module, optimizer_state: State) -> dict[str, Any]:
    """Flattened optimizer state to save, with a tied weight's entries under each of its names.

    A split made by hand needs it, since nothing there says which name is the first.
    """
    state = dict(optimizer_state)
    for first, *others in _names_by_weight(model).values():
        for name in others:
            state |= {new: state[old] for old, new in _keys(optimizer_state, first, name)}
    return state


def _names_by_weight(model: nn.Module) -> dict[int, list[str]]:
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[id(weight)].append(name)
    return names


def _keys(state: State, old: str, new: str) -> Iterator[tuple[str, str]]:
    """Each key of the weight named `old`, with what it would be under the name `new`."""
    for key in state:
        section, _, rest = key.partition(".")
        if rest.startswith(f"{old}."):
            yield key, f"{section}.{new}{rest.removeprefix(old)}"


def _later_names(model: nn.Module) -> Iterator[tuple[str, str]]:
    """(Its name here, its first name) for each tied weight that `model` has no first use of."""
    for path, module in model.named_modules():
        # In a model that gives the layers other names, the first name means nothing.
        if FIRST_NAMES in vars(module) and path in vars(module)[NAMES]:
            names = _names_by_weight(model)
            for attribute, first in vars(module)[FIRST_NAMES].items():
                weight = getattr(module, attribute, None)
                # Copies that are cut in different ways cannot be parts of one saved tensor.
                is_apart = getattr(weight, "is_placed_apart", False)
                is_here = any(first in each for each in names.values())
                if id(weight) in names and not (is_apart or is_here):
                    yield names[id(weight)][0], first


def _renamed(state: State, names: Iterable[tuple[str, str]]) -> State:
    pairs = [pair for old, new in names for pair in _keys(state, old, new)]
    if not pairs:
        return state
    gone = {old for old, _ in pairs}
    kept = {key: value for key, value in state.items() if key not in gone}
    return kept | {new: state[old] for old, new in pairs}


rename_flat_optimizer_state(
    on_get=lambda model, state: _renamed(state, _later_names(model)),
    on_set=lambda model, state: _renamed(state, ((new, old) for old, new in _later_names(model))),
)
