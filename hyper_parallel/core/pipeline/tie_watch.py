"""Notice ties as a model is built, so that a split made by hand keeps them.

By the time a rank makes its stages, the other users of a tied weight may have been deleted, and
no rank can see another's. So importing this module starts a watch over all modules, which leaves
two kinds of note on them. Both are plain data, and survive `deepcopy`.

ENDS: after `head.weight = embedding.weight`, each of the two has the tie and its position in it.
REPEATS: a layer that is in one model twice has its names there.
"""

import gc
import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from hyper_parallel.core._torch import own_modules, own_parameters, watch_unhooked_changes

ENDS, REPEATS = "_pipeline_tie_ends", "_pipeline_repeats"

Edge = tuple[nn.Module, str, nn.Module]  # parent, name, child

# By id, since `swap_tensors` refuses a tensor with a weak reference. Entries may be stale.
_holders: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_parents: dict[int, list[weakref.ref[nn.Module]]] = {}  # those that have held each module
_serials: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


def _on_parameter(module: nn.Module, name: str, weight: Any) -> None:
    old = own_parameters(module).get(name)
    if weight is old or any(w is not None and type(w) is not nn.Parameter for w in (old, weight)):
        return  # sharding replaces parameters, and unties nothing
    _note_holder(module, name, weight)


def _note_holder(module: nn.Module, name: str, weight: nn.Parameter) -> None:
    if was_tied := vars(module).get(ENDS, {}).pop(name, None):
        tie, position = was_tied
        tie["ends"].pop(position, None)  # a shallow copy of the module may have done so
    # Loaders replace parameters unseen, and then tie the model again.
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
    """`layer` is about to become `parent`'s child, or has done so."""
    if layer is None or torch.compiler.is_compiling():
        return
    _link(layer, parent)
    edge, below = (parent, name, layer), _below(layer)

    # A replacement unties the old layer, unless it only wraps it or prunes it away.
    children = own_modules(parent)  # TorchScript's has no `get`
    old = children[name] if name in children else None  # noqa: SIM401
    if old is not None and id(old) not in below and _has_weights(below):
        vars(old).pop(REPEATS, None)
        _note_repeats(old, edge)
    for key, module in below.items():
        if len(_parents.get(key, ())) > 1 and _may_repeat(key) and _has_weights(_below(module)):
            _note_repeats(module, edge)


def _link(layer: nn.Module, parent: nn.Module) -> None:
    if (key := id(layer)) not in _parents:
        weakref.finalize(layer, _parents.pop, key).atexit = False
    _parents[key] = [reference for reference in _parents.get(key, ()) if reference() is not None]
    if _links(layer, parent) < 2:
        _parents[key].append(weakref.ref(parent))


def _links(layer: nn.Module, parent: nn.Module) -> int:
    """How often `parent` has taken `layer`: never, once, or 2 for more."""
    return sum(reference() is parent for reference in _parents.get(id(layer), ()))


def _may_repeat(key: int) -> bool:
    """Whether two ways up from a module meet. This is quick, since some models slice in forward."""
    above = [key]
    for each in above:
        for reference in _parents.get(each, ()):
            if (parent := reference()) is not None:
                if id(parent) in above:
                    return True
                above.append(id(parent))
    return False


def _below(layer: nn.Module) -> dict[int, nn.Module]:
    found, unvisited = {}, [layer]
    for module in unvisited:
        if module is not None and id(module) not in found and _is_built(module):
            found[id(module)] = module
            unvisited += own_modules(module).values()
    return found


def _is_built(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def _has_weights(modules: dict[int, nn.Module]) -> bool:
    return any(len(own_parameters(module)) for module in modules.values())


def _note_repeats(layer: nn.Module, new: Edge) -> None:
    names = defaultdict(list)
    for ancestor, name in _names(layer, new, ()):
        names[ancestor].append(name)
    for found in sorted(map(sorted, names.values()), key=lambda found: len(found[0])):
        noted = vars(layer).get(REPEATS, [""])
        # A slice has fewer names than the whole. A larger model has longer ones, which tell apart
        # the repeats within blocks that are alike.
        is_longer = len(found) == len(noted) > 1 and all(map(str.endswith, found, noted))
        if len(found) > len(noted) or is_longer:
            vars(layer)[REPEATS] = found


def _names(layer: nn.Module, new: Edge, path: tuple[int, ...]) -> Iterator[tuple[int, str]]:
    """The id of each module above `layer`, with each name that `layer` has in it."""
    for parent in {id(ref()): ref() for ref in _parents.get(id(layer), ())}.values():
        if parent is None or id(parent) in path:
            continue
        names = [name for name, child in own_modules(parent).items() if child is layer]
        if parent is new[0]:
            names = [name for name in names if name != new[1]] + [new[1]] * (layer is new[2])
        above = list(_names(parent, new, (*path, id(parent)))) if names else []
        for name in names:
            yield id(parent), name
            yield from ((ancestor, f"{prefix}.{name}") for ancestor, prefix in above)


def _review_parameters(module: nn.Module) -> None:
    for name, weight in own_parameters(module).items():
        if type(weight) is not nn.Parameter:
            continue
        if name in vars(module).get(ENDS, ()):
            _holders[id(weight)] = module
        else:
            _note_holder(module, name, weight)


def _review_children(module: nn.Module) -> None:
    listed = Counter[int]()
    for name, layer in own_modules(module).items():
        listed[id(layer)] += 1
        if listed[id(layer)] > _links(layer, module):
            _on_module(module, name, layer)


def _catch_up() -> None:
    """Go through the models that were built before this import, each from its root."""
    modules = [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)]
    modules = list(filter(_is_built, modules))
    children = {id(child) for module in modules for child in own_modules(module).values()}
    roots = [module for module in modules if id(module) not in children]
    for module in {id(m): m for root in roots for m in root.modules()}.values():
        _review_parameters(module)
        _review_children(module)


module_hooks.register_module_parameter_registration_hook(_on_parameter)
module_hooks.register_module_module_registration_hook(_on_module)
watch_unhooked_changes(_review_parameters, _review_children)
_catch_up()
