"""Work out from the notes of `tie_watch` which weights of different ranks are one.

A rank that holds only some ends of a tie has loose ends. Ranks that built the same model describe
a tie alike, and loose ends that complete one another are one weight. Where that is in doubt, it
is an error.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from hyper_parallel.core._torch import own_parameters
from hyper_parallel.core.pipeline.actions import ScheduleError
from hyper_parallel.core.pipeline.layers import Site, tie_label
from hyper_parallel.core.pipeline.tie_watch import ENDS, REPEATS


class Ends(NamedTuple):
    """The part of one tie that one rank holds."""

    tie: str
    serial: int
    """Tells apart the ties that are described alike."""
    size: int
    held: tuple[int | str | None, ...]
    """The positions of the ends. Those of a repeated layer are unknown, so it gives where it is
    in the stages; or None for each, if its names differ only in numbers and so are no aliases."""
    label: str | None = None
    """The key that `label_layers` or `tie_weight` gave to one of them."""


def held_ends(layers: dict[str, nn.Module]) -> list[tuple[Ends, list[Site]]]:
    """What `layers`, which are all of one rank's, hold of each tie."""
    uses = defaultdict(list)
    for key, layer in layers.items():
        for name, module in layer.named_modules(prefix=key, remove_duplicate=False):
            uses[module].append(f"{type(layer).__name__} {name.partition('.')[2]}")
    found = [pair for module, names in uses.items() for pair in _repeats(module, names)]
    ties: dict[int, tuple[dict[str, Any], dict[int, Site]]] = {}
    for module in uses:
        for name, (tie, position) in vars(module).get(ENDS, {}).items():
            if own_parameters(module).get(name) is not None:
                ties.setdefault(id(tie), (tie, {}))[1][position] = module, name
    for tie, held in ties.values():
        ends = Ends(" = ".join(tie["ends"].values()), tie["serial"], len(tie["ends"]), tuple(held))
        found.append((ends, list(held.values())))
    return [(ends._replace(label=tie_label(sites)), sites) for ends, sites in found]


def _repeats(module: nn.Module, uses: list[str]) -> Iterator[tuple[Ends, list[Site]]]:
    if names := vars(module).get(REPEATS):
        is_listed = len({re.sub(r"\d+", "", name) for name in names}) == 1
        held = (None,) * len(uses) if is_listed else tuple(uses)
        for path, _ in module.named_parameters():
            parent, _, name = path.rpartition(".")
            tie = f"{type(module).__name__}.{path} of layers {', '.join(names)}"
            yield Ends(tie, 0, len(names), held), [(module.get_submodule(parent), name)]


def join_ends(everyone: Sequence[Ends]) -> dict[Ends, str]:
    """A key for each of the pipeline's loose ends that others complete."""
    by_tie = defaultdict(list)
    for ends in everyone:
        by_tie[ends.tie].append(ends)
    return {ends: key for alike in by_tie.values() for ends, key in _join_alike(alike)}


def _join_alike(alike: list[Ends]) -> Iterator[tuple[Ends, str]]:
    tie, loose = alike[0].tie, [ends for ends in alike if len(ends.held) < ends.size]
    if all(ends.label for ends in loose):
        return
    sample, are_equal = loose[0].held[0], len({ends.held for ends in loose}) == 1
    if len(loose) < len(alike) and (are_equal or not isinstance(sample, int)):
        raise _unclear(tie)  # a missing end may be on a rank that kept them all
    if are_equal and isinstance(sample, int):
        return  # as when each layer took over the weight of one that it replaced
    if are_equal and isinstance(sample, str) and len(loose) > 1:
        raise _unclear(tie)  # each rank may have built a layer of its own, with an alias
    groups = defaultdict(list)
    is_one = _fit(loose)  # then the serials may differ: some rank built a model more
    for ends in loose:
        groups[0 if is_one else ends.serial].append(ends)
    for serial, group in groups.items():
        if len(loose) > 1 and (len(group) == 1 or not _fit(group)):
            raise _unclear(tie)
        key = next((ends.label for ends in group if ends.label), f"{tie} #{serial}")
        yield from ((ends, key) for ends in group if not ends.label)


def _fit(group: Sequence[Ends]) -> bool:
    held = [end for ends in group for end in ends.held]
    return len(held) <= group[0].size and (
        not isinstance(held[0], int) or len(set(held)) == len(held)
    )


def _unclear(tie: str) -> ScheduleError:
    return ScheduleError(
        f"weights seem to be tied across stages ({tie}), but it is unclear which to which. Call "
        "label_layers on the whole model before splitting it; or, if they are not one weight, "
        "give each a key of its own with tie_weight"
    )
