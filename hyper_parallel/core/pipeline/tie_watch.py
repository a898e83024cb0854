"""Notice ties as a model is built, so that a split made by hand keeps them.

Note [Loose ends]
By the time a rank makes its stages, the other users of a tied weight may have been deleted, and
no rank can see another's. So a hook watches every `head.weight = embedding.weight`, and notes on
both modules a tie with an end for each. The notes are plain data, and survive `deepcopy`. A rank
that holds only some ends of a tie has loose ends. Ranks that built the same model describe a tie
alike, and loose ends that complete one another are one weight. A layer that is listed twice in a
Sequential or ModuleList is a tie too, whose ends can only be counted.
"""

import gc
import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as module_hooks

from hyper_parallel.core._torch import own_modules, own_parameters
from hyper_parallel.core.pipeline.actions import ScheduleError
from hyper_parallel.core.pipeline.layers import TIES, Site

ENDS, REPEATS = "_pipeline_tie_ends", "_pipeline_repeats"

# By id, since `swap_tensors` refuses a tensor with a weak reference. Entries may be stale.
_holders: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_last_list: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_serials: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


class LooseEnds(NamedTuple):
    """The part of one tie that one rank holds."""

    tie: str
    serial: int
    """Tells apart the ties that are described alike."""
    size: int
    held: tuple[int | None, ...]
    """The positions of the ends, or None for each if they can only be counted."""


def _on_parameter(module: nn.Module, name: str, weight: Any) -> None:
    old = own_parameters(module).get(name)
    if weight is old or any(w is not None and type(w) is not nn.Parameter for w in (old, weight)):
        return  # sharding replaces parameters, and unties nothing
    _note_holder(module, name, weight)


def _note_holder(module: nn.Module, name: str, weight: nn.Parameter) -> None:
    if was_tied := vars(module).get(ENDS, {}).pop(name, None):
        tie, position = was_tied
        tie["ends"].pop(position, None)  # a shallow copy of the module may have done so
    # `to_empty` replaces parameters unseen, and the model is then tied again.
    suspects = list(_holders.values()) if was_tied else [_holders.get(id(weight))]
    for holder in (suspect for suspect in suspects if suspect is not None):
        for attribute, other in own_parameters(holder).items():
            if other is weight and (holder, attribute) != (module, name):
                _add_end(holder, attribute, module, name)
                return
    _holders[id(weight)] = module


def _add_end(holder: nn.Module, attribute: str, module: nn.Module, name: str) -> None:
    end = f"{type(module).__name__}.{name}"
    if attribute not in vars(holder).setdefault(ENDS, {}):
        shape = list(own_parameters(holder)[attribute].shape)
        first = f"{type(holder).__name__}.{attribute} {shape}"
        vars(holder)[ENDS][attribute] = {"ends": {0: first}, "serial": next(_serials[first])}, 0
    tie, _ = vars(holder)[ENDS][attribute]
    position = max(tie["ends"], default=0) + 1
    tie["ends"][position] = end
    vars(module).setdefault(ENDS, {})[name] = tie, position


def _on_module(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
    if not isinstance(parent, (nn.Sequential, nn.ModuleList)) or layer is None:
        return
    if (old := own_modules(parent).get(name)) is not None and old is not layer:
        vars(old).pop(REPEATS, None)
        _note_repeats(old, {**own_modules(parent), name: layer})
    if _last_list.get(id(layer)) is parent:
        _note_repeats(layer, {**own_modules(parent), name: layer})
    _last_list[id(layer)] = parent


def _note_repeats(layer: nn.Module, listed: dict[str, Any]) -> None:
    names = [name for name, child in listed.items() if child is layer]
    if len(names) > len(vars(layer).get(REPEATS, [None])):  # a slice has fewer than the whole
        vars(layer)[REPEATS] = names


def loose_ends(layers: Iterable[nn.Module]) -> list[tuple[LooseEnds, list[Site]]]:
    """The ties that `layers`, which are all of one rank's, hold only a part of."""
    uses = Counter(m for layer in layers for _, m in layer.named_modules(remove_duplicate=False))
    found: list[tuple[LooseEnds, list[Site]]] = []
    ties: dict[int, tuple[dict[str, Any], dict[int, Site]]] = {}
    for module, count in uses.items():
        for name, (tie, position) in vars(module).get(ENDS, {}).items():
            if own_parameters(module).get(name) is not None:
                ties.setdefault(id(tie), (tie, {}))[1][position] = module, name
        if count < len(names := vars(module).get(REPEATS, ())):
            for path, _ in module.named_parameters():
                parent, _, name = path.rpartition(".")
                label = f"{type(module).__name__}.{path} of layers {', '.join(names)}"
                ends = LooseEnds(label, 0, len(names), (None,) * count)
                found.append((ends, [(module.get_submodule(parent), name)]))
    for tie, held in ties.values():
        if len(held) < len(tie["ends"]):
            label = " = ".join(tie["ends"].values())
            ends = LooseEnds(label, tie["serial"], len(tie["ends"]), tuple(held))
            found.append((ends, list(held.values())))
    return [
        (ends, sites)
        for ends, sites in found
        if not any(name in vars(module).get(TIES, ()) for module, name in sites)
    ]


def join_ends(everyone: Sequence[LooseEnds]) -> dict[LooseEnds, str]:
    """A key for each of the pipeline's loose ends that others complete."""
    keys: dict[LooseEnds, str] = {}
    for tie in dict.fromkeys(ends.tie for ends in everyone):
        alike = [ends for ends in everyone if ends.tie == tie]
        if len({ends.held for ends in alike}) == 1 and None not in alike[0].held:
            continue  # as when each layer took over the weight of one that it replaced
        groups = defaultdict(list)
        is_one = _fit(alike)  # then the serials may differ: some rank built a model more
        for ends in alike:
            groups[0 if is_one else ends.serial].append(ends)
        for serial, group in groups.items():
            if len(alike) > 1 and (len(group) == 1 or not _fit(group)):
                raise ScheduleError(
                    f"weights are tied across stages ({tie}), but it is unclear which to which. "
                    "Call label_layers on the whole model before splitting it"
                )
            keys |= dict.fromkeys(group, f"{tie} #{serial}")
    return keys


def _fit(group: Sequence[LooseEnds]) -> bool:
    held = [position for ends in group for position in ends.held]
    return len(held) <= group[0].size and (None in held or len(set(held)) == len(held))


def _catch_up() -> None:
    """Go through the models that were built before this import, each from its root."""
    modules = [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)]
    modules = [module for module in modules if "training" in vars(module)]  # `__init__` has run
    children = {id(child) for module in modules for child in module.children()}
    roots = [module for module in modules if id(module) not in children]
    for module in {id(m): m for root in roots for m in root.modules()}.values():
        for name, weight in own_parameters(module).items():
            if type(weight) is nn.Parameter and name not in vars(module).get(ENDS, ()):
                _note_holder(module, name, weight)
        for name, layer in own_modules(module).items():
            _on_module(module, name, layer)


module_hooks.register_module_parameter_registration_hook(_on_parameter)
module_hooks.register_module_module_registration_hook(_on_module)
_catch_up()
