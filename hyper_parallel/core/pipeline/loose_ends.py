"""Work out from the notes of `tie_watch` which weights of different ranks are one.

A rank that holds only some ends of a tie has loose ends. Ranks that built the same model describe
a tie alike, and loose ends that complete one another are one weight. Where that is in doubt, it
is an error.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from hyper_parallel.core.pipeline.actions import ScheduleError
from hyper_parallel.core.pipeline.layers import tie_label
from hyper_parallel.core.pipeline.tie_watch import REPEATS, Site, age, ties_in


class Ends(NamedTuple):
    """The part of one tie that one rank holds."""

    tie: str
    serials: tuple[int, int]
    """Tell apart the ties that are described alike: one counts from the latest, one from the
    first. Ranks may have built different numbers of other models, earlier or since."""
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
    for tie, held in ties_in(uses):
        serials = age(tie), tie["serial"]
        ends = Ends(" = ".join(tie["ends"].values()), serials, len(tie["ends"]), tuple(held))
        found.append((ends, list(held.values())))
    return [(ends._replace(label=tie_label(sites)), sites) for ends, sites in found]


def _repeats(module: nn.Module, uses: list[str]) -> Iterator[tuple[Ends, list[Site]]]:
    if names := vars(module).get(REPEATS):
        is_listed = len({re.sub(r"\d+", "", name) for name in names}) == 1
        held = (None,) * len(uses) if is_listed else tuple(uses)
        for path, _ in module.named_parameters():
            parent, _, name = path.rpartition(".")
            tie = f"{type(module).__name__}.{path} of layers {', '.join(names)}"
            yield Ends(tie, (0, 0), len(names), held), [(module.get_submodule(parent), name)]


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
    for number, group in enumerate(_groups(loose)):
        key = next((ends.label for ends in group if ends.label), f"{tie} #{number}")
        yield from ((ends, key) for ends in group if not ends.label)


def _groups(loose: list[Ends]) -> list[list[Ends]]:
    """The ends of each weight."""
    if _fit(loose):
        return [loose]
    for count in range(2):
        groups = defaultdict(list)
        for ends in loose:
            groups[ends.serials[count]].append(ends)
        if all(len(group) > 1 and _fit(group) for group in groups.values()):
            return list(groups.values())
    raise _unclear(loose[0].tie)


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
