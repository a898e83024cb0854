"""The failure of a numerical check, and the exchange that lets every rank raise the same one."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from hyper_parallel.testing.findings import Evidence, Finding
from hyper_parallel.testing.source import Site, user_site

T = TypeVar("T")
MAX_LISTED = 6


class Divergence(AssertionError):
    """Values differ from the reference, or replicas differ from each other."""

    kind = "divergence"


def divergence(
    headline: str,
    evidence: Iterable[Evidence] = (),
    notes: Sequence[str] = (),
    site: Site | None = None,
) -> Divergence:
    notes = [*notes, f"Checked at {site or user_site()}"]
    return Divergence(str(Finding(Divergence.kind, headline, list(evidence), notes)))


def listed(items: Iterable[str]) -> str:
    """The first few distinct items, and how many more there are."""
    distinct = list(dict.fromkeys(items))
    rest = len(distinct) - MAX_LISTED
    return ", ".join(distinct[:MAX_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def exchange(value: T, group: Any = None) -> dict[int, T]:
    """Every rank's `value`, by global rank. Torch's own fake group has no peers to ask."""
    if not dist.is_initialized() or dist.get_backend(group) == "fake":
        return {own_rank(): value}
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    values: list[Any] = [None] * len(ranks)
    dist.all_gather_object(values, value, group=group)
    return dict(zip(ranks, values, strict=True))
