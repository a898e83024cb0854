"""Cut a list of layers into stages of even cost."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any

from torch import nn

from hyper_parallel.core.pipeline.layers import label_layers
from hyper_parallel.core.pipeline.tied_state import note_first_names


def split_layers(
    layers: Iterable[nn.Module] | Mapping[str, nn.Module] | nn.ModuleDict,
    num_stages: int,
    costs: Iterable[float] | None = None,
    *,
    model: nn.Module | None = None,
) -> list[list[nn.Module]]:
    """Consecutive runs of `layers` that make the heaviest stage as light as it can be.

    Each layer costs 1 by default. The layers are labelled with their names and tied weights in
    `model`, which by default is `layers` itself; so split before sharding.
    """
    if isinstance(layers, Mapping):
        layers = nn.ModuleDict(layers)
    modules: list[Any] = list(layers.values() if isinstance(layers, nn.ModuleDict) else layers)
    for position, module in enumerate(modules):
        if not isinstance(module, nn.Module):
            raise TypeError(f"layers[{position}] is a {type(module).__name__}, not an nn.Module")
    if not isinstance(num_stages, int) or not 1 <= num_stages <= len(modules):
        raise ValueError(
            f"num_stages must be an integer from 1 to the {len(modules)} layers, not {num_stages!r}"
        )
    weights = [1.0] * len(modules) if costs is None else [float(cost) for cost in costs]
    if len(weights) != len(modules):
        raise ValueError(f"costs has {len(weights)} entries for {len(modules)} layers")
    if not all(0 <= weight < math.inf for weight in weights):
        raise ValueError(f"costs must be finite and not negative, but are {weights}")
    if model is None:
        model = layers if isinstance(layers, nn.Module) else nn.ModuleList(modules)
    known = set(model.modules())
    for position, module in enumerate(modules):
        if module not in known and module.state_dict():
            raise ValueError(f"layers[{position}] is not a submodule of model, so it has no name")
    label_layers(model)
    note_first_names(modules)
    return [modules[start:end] for start, end in pairwise(_cuts(weights, num_stages))]


def _cuts(weights: list[float], stages: int) -> list[int]:
    ratios = [weight.as_integer_ratio() for weight in weights]  # integers keep the search exact
    scale = max(denominator for _, denominator in ratios)
    before = [0, *accumulate(top * (scale // bottom) for top, bottom in ratios)]
    count, total = len(weights), before[-1]

    def earliest_starts(limit: int) -> list[int]:
        """Where the last k stages start, for each k, if each takes all that `limit` allows."""
        starts = [count]
        for _ in range(stages):
            starts.append(bisect_left(before, before[starts[-1]] - limit))
        return starts

    low, limit = 0, total
    while low < limit:
        middle = (low + limit) // 2
        low, limit = (low, middle) if earliest_starts(middle)[-1] == 0 else (middle + 1, limit)

    # Many splits may meet the limit: take the cut nearest to an even share of what is left.
    starts, cuts = earliest_starts(limit), [0]
    for later in reversed(range(stages)):
        used = before[cuts[-1]]
        first = max(starts[later], cuts[-1] + 1)
        last = min(bisect_right(before, used + limit) - 1, count - later)
        _, cut = min(
            (abs((before[end] - used) * (later + 1) - (total - used)), end)
            for end in range(first, last + 1)
        )
        cuts.append(cut)
    return cuts
