"""Compare the ranks' settings once, so that a mistake on one rank is an error on all."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from hyper_parallel.core.pipeline.actions import ScheduleError
from hyper_parallel.core.pipeline.layers import Keywords
from hyper_parallel.core.pipeline.loose_ends import Ends, join_ends
from hyper_parallel.core.pipeline.tie_watch import Site


class Claim(NamedTuple):
    """What one rank brings to the pipeline."""

    settings: dict[str, Any]
    """Must be the same on all ranks."""
    stages: list[int]
    has_loss: bool
    keywords: list[Keywords]
    ties: set[str]
    ends: list[Ends]


def gather_claims(claim: Claim, group: dist.ProcessGroup | None, ranks: int) -> list[Claim]:
    claims = [claim] * ranks
    if ranks > 1:
        dist.all_gather_object(claims, claim, group=group)
    for rank, other in enumerate(claims):
        for name, value in claims[0].settings.items():
            if other.settings[name] != value:
                raise ScheduleError(
                    f"the pipeline's ranks disagree on {name}: rank 0 has {value}, "
                    f"rank {rank} has {other.settings[name]}"
                )
    return claims


def check_placement(claims: Sequence[Claim], home: Mapping[int, int]) -> None:
    wrong = [
        f"  rank {rank} must hold stage_index {expected}, but holds {claim.stages}"
        for rank, claim in enumerate(claims)
        if claim.stages != (expected := sorted(s for s, at in home.items() if at == rank))
    ]
    if wrong:
        title = "the stages are not where the schedule puts them (ranks count within the group):"
        raise ScheduleError("\n".join([title, *wrong]))
    last = home[len(home) - 1]
    if not claims[last].has_loss and any(claim.has_loss for claim in claims):
        raise ScheduleError(f"rank {last} holds the last stage, but its schedule has no loss_fn")


def settle_ties(
    claims: Sequence[Claim], labelled: dict[str, list[Site]], held: list[tuple[Ends, list[Site]]]
) -> tuple[dict[str, list[Site]], dict[str, list[int]]]:
    """For each tied weight that this rank has, its uses here, and the ranks that have it."""
    keys = join_ends([ends for claim in claims for ends in claim.ends])
    sites = dict(labelled)
    for ends, own in held:
        if ends in keys:
            sites[keys[ends]] = [*sites.get(keys[ends], ()), *own]
    ties = [claim.ties | {keys.get(ends) for ends in claim.ends} for claim in claims]
    return sites, {key: [rank for rank, has in enumerate(ties) if key in has] for key in sites}
