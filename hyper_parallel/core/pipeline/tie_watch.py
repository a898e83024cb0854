"""Notice ties as a model is built, so that a split made by hand keeps them.

By the time a rank makes its stages, the other users of a tied weight may have been deleted, and
no rank can see another's. So importing this module starts a watch over all modules, which leaves
two kinds of note on them. Both are plain data, and survive `deepcopy`.

ENDS: after `head.weight = embedding.weight`, each of the two has the tie and its position in it.
REPEATS: a layer that is in one model twice has its names there.
"""

import gc
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from hyper_parallel.core._torch import own_modules, own_parameters, watch_unhooked_changes

ENDS, REPEATS = "_pipeline_tie_ends", "_pipeline_repeats"

Edge = tuple[nn.Module, str, nn.Module]  # parent, name, child
Site = tuple[nn.Module, str]  # a module and the name of one of its own parameters
Tie = dict[str, Any]  # "ends" describes each by its position; "serial" counts the ties so described

# By id, since `swap_tensors` refuses a tensor with a weak reference. Entries may be stale.
_holders: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
# Those that have held each module, by their id and whether they have done so before.
_parents: dict[int, weakref.WeakValueDictionary[tuple[int, bool], nn.Module]] = {}
_made = Counter[str]()  # ties, by their first end


def age(tie: Tie) -> int:
    """How many ties with such a first end have been made since this one."""
    return _made[tie["ends"].get(0)] - tie["serial"]


def ties_in(modules: Iterable[nn.Module]) -> list[tuple[Tie, dict[int, Site]]]:
    """Each tie of which `modules` have ends, with those by their positions."""
    ties: dict[int, tuple[Tie, dict[int, Site]]] = {}
    for module in modules:
        for name, (tie, position) in vars(module).get(ENDS, {}).items():
            if own_parameters(module).get(name) is not None:
                ties.setdefault(id(tie), (tie, {}))[1][position] = module, name
    return list(ties.values())


def untie_copies(modules: Iterable[nn.Module]) -> None:
    """Within one model, an end that was copied by itself is another weight."""
    alike = defaultdict(list)
    for tie, held in ties_in(modules):
        alike[tie["serial"], tuple(tie["ends"].values())].append((tie, held))
    for tie, held in (each for copies in alike.values() if len(copies) > 1 for each in copies):
        tie["ends"] = {position: end for position, end in tie["ends"].items() if position in held}


def _alive(modules: weakref.WeakValueDictionary[Any, nn.Module] | None) -> list[nn.Module]:
    """Unlike `values`, this lets another thread build modules meanwhile."""
    found = (reference() for reference in modules.valuerefs()) if modules else ()
    return [module for module in found if module is not None]


def _on_parameter(module: nn.Module, name: str, weight: Any) -> None:
    if torch.compiler.is_compiling():
        return
    old = own_parameters(module).get(name)
    if weight is old or any(w is not None and type(w) is not nn.Parameter for w in (old, weight)):
        return  # sharding replaces parameters, and unties nothing
    _note_holder(module, name, weight)


def _note_holder(module: nn.Module, name: str, weight: nn.Parameter) -> None:
    if was_tied := vars(module).get(ENDS, {}).pop(name, None):
        tie, position = was_tied
        tie["ends"].pop(position, None)  # a shallow copy of the module may have done so
    for holder in _suspects(weight, everywhere=bool(was_tied)):
        for attribute, other in list(own_parameters(holder).items()):
            if other is weight and (holder, attribute) != (module, name):
                _add_end(holder, attribute, module, name)
                return
    _holders[id(weight)] = module


def _suspects(weight: nn.Parameter, everywhere: bool) -> Iterator[nn.Module]:
    if (holder := _holders.get(id(weight))) is not None:
        yield holder
    if everywhere:  # Loaders replace parameters unseen, and then tie the model again.
        yield from {id(module): module for module in _alive(_holders)}.values()


def _add_end(holder: nn.Module, attribute: str, module: nn.Module, name: str) -> None:
    end = f"{type(module).__name__}.{name}"
    if attribute not in vars(holder).setdefault(ENDS, {}):
        weight = own_parameters(holder)[attribute]
        first = f"{type(holder).__name__}.{attribute} {[] if weight.is_nested else [*weight.shape]}"
        _made[first] += 1
        vars(holder)[ENDS][attribute] = {"ends": {0: first}, "serial": _made[first]}, 0
    tie, _ = vars(holder)[ENDS][attribute]
    position = next(reversed(tie["ends"]), 0) + 1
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
    old = children[name] if name in children else None
    if old is not None and id(old) not in below and _has_weights(below):
        vars(old).pop(REPEATS, None)
        _note_repeats(old, edge)
        if ties_in(below.values()):  # as in `model.head = deepcopy(model.head)`
            others = [child for key, child in children.items() if key != name]
            untie_copies(_below(layer, *others).values())
    for key, module in below.items():
        if len(_parents.get(key, ())) > 1 and _has_weights(_below(module)) and _may_repeat(key):
            _note_repeats(module, edge)


def _link(layer: nn.Module, parent: nn.Module) -> None:
    if (key := id(layer)) not in _parents:
        _parents[key] = weakref.WeakValueDictionary()
        weakref.finalize(layer, _parents.pop, key, None).atexit = False
    _parents[key][id(parent), (id(parent), False) in _parents[key]] = parent


def _links(layer: nn.Module, parent: nn.Module) -> int:
    """How often `parent` has taken `layer`: never, once, or 2 for more."""
    return sum((id(parent), again) in _parents.get(id(layer), ()) for again in (False, True))


def _may_repeat(key: int) -> bool:
    """Whether two ways up from a module meet. This is quick, since some models slice in forward."""
    seen, unvisited = {key}, [key]
    while unvisited:
        for parent in map(id, _alive(_parents.get(unvisited.pop()))):
            if parent in seen:
                return True
            seen.add(parent)
            unvisited.append(parent)
    return False


def _below(*layers: nn.Module | None) -> dict[int, nn.Module]:
    found, unvisited = {}, list(layers)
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
    for parent in {id(each): each for each in _alive(_parents.get(id(layer)))}.values():
        if id(parent) in path:
            continue
        names = [name for name, child in list(own_modules(parent).items()) if child is layer]
        if parent is new[0]:
            names = [name for name in names if name != new[1]] + [new[1]] * (layer is new[2])
        above = list(_names(parent, new, (*path, id(parent)))) if names else []
        for name in names:
            yield id(parent), name
            yield from ((ancestor, f"{prefix}.{name}") for ancestor, prefix in above)


def _review_parameters(module: nn.Module) -> None:
    if torch.compiler.is_compiling():
        return
    for name, weight in own_parameters(module).items():
        if type(weight) is not nn.Parameter:
            continue
        if name in vars(module).get(ENDS, ()):
            _holders[id(weight)] = module
        else:
            _note_holder(module, name, weight)


def _review_children(module: nn.Module) -> None:
    if torch.compiler.is_compiling():
        return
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
