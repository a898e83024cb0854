"""Layers that remember the whole model: their names in it, and the weights that they share.

The labels sit on modules, not on parameters, because sharding replaces parameters.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from hyper_parallel.core.pipeline.tie_watch import Site, untie_copies

NAMES, TIES, FOUND_TIES = "_pipeline_names", "_pipeline_ties", "_pipeline_found_ties"


def label_layers(model: nn.Module) -> None:
    """Note on each submodule its name in `model`, and which of its weights are tied."""
    untie_copies(model.modules())
    names = defaultdict(list)
    uses: defaultdict[int, dict[str, Site]] = defaultdict(dict)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
        vars(module).pop(FOUND_TIES, None)
        for attribute, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            uses[id(weight)][f"{name}.{attribute}".lstrip(".")] = module, attribute
    for module, found in names.items():
        if module is not model:
            vars(module)[NAMES] = found
    for tied in uses.values():
        if len(tied) > 1:
            key = tie_label(tied.values()) or next(iter(tied))
            for module, attribute in tied.values():
                vars(module).setdefault(FOUND_TIES, {})[attribute] = key


def tie_weight(module: nn.Module, name: str, key: str) -> None:
    """Declare that parameter `name` of `module` is one weight with all others of this `key`."""
    module.get_parameter(name)
    path, _, attribute = name.rpartition(".")
    vars(module.get_submodule(path)).setdefault(TIES, {})[attribute] = key


def _keys(module: nn.Module) -> dict[str, str]:
    return vars(module).get(FOUND_TIES, {}) | vars(module).get(TIES, {})


def tie_label(sites: Iterable[Site]) -> str | None:
    return next(filter(None, (_keys(module).get(name) for module, name in sites)), None)


def labelled_ties(model: nn.Module) -> dict[str, list[Site]]:
    sites = defaultdict(list)
    for module in model.modules():
        for attribute, key in _keys(module).items():
            sites[key].append((module, attribute))
    return dict(sites)


def call_arguments(output: Any) -> tuple[Any, ...]:
    """One layer's output as the next one's positional arguments."""
    return tuple(output) if isinstance(output, (tuple, list)) else (output,)


class Keywords:
    """The keyword arguments that a module's `forward` takes."""

    def __init__(self, module: nn.Module) -> None:
        parameters = inspect.signature(module.forward).parameters.values()
        self.names = {p.name for p in parameters}
        self.positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def __contains__(self, name: str) -> bool:
        return self.takes_any or name in self.names

    def select(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Those of `kwargs` that it takes, and that `args` have not filled."""
        if not kwargs:
            return kwargs
        filled = self.positional[: len(args)]
        return {k: value for k, value in kwargs.items() if k in self and k not in filled}


class Layers(nn.Module):
    """Modules that run back to back, registered under their names in the whole model.

    `layers` maps the name to use for a module that has no label to that module.
    """

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._calls = [(layer, Keywords(layer)) for layer in layers.values()]
        for fallback, layer in layers.items():
            for name in getattr(layer, NAMES, [fallback]):
                self._register(name, layer)

    def _register(self, name: str, layer: nn.Module) -> None:
        *path, last = name.split(".")
        parent: nn.Module = self
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = getattr(parent, step)
        if getattr(parent, last, layer) is not layer:
            raise ValueError(
                f"two different layers are named {name!r}: "
                "call split_layers or label_layers on the model that holds them both"
            )
        parent.add_module(last, layer)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for layer, keywords in self._calls:
            output = layer(*args, **keywords.select(args, kwargs))
            args = call_arguments(output)
        return output
