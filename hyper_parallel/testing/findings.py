"""What the harness reports: findings, and the failure that carries one out of the ranks."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hyper_parallel.testing.source import Site

KINDS = (
    "deadlock",
    "mismatch",
    "in-flight",
    "race",
    "unportable",
    "divergence",
    "died",
    "timeout",
)


def spans(ranks: Iterable[int]) -> str:
    """`0-2, 5` for 0, 1, 2 and 5."""
    parts = []
    for _, run in itertools.groupby(enumerate(sorted(set(ranks))), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ", ".join(parts)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0-3`."""
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {spans(distinct)}"


class Evidence(NamedTuple):
    """One thing that a rank did, and where. Ranks that did the same are shown on one line."""

    rank: int
    action: str
    site: Site | None = None


@dataclass(frozen=True)
class Finding:
    """A fault in the program under test."""

    kind: str
    headline: str
    evidence: Sequence[Evidence] = ()
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        folded: dict[tuple[str, Site | None], list[int]] = {}
        for rank, action, site in self.evidence:
            folded.setdefault((action, site), []).append(rank)
        rows = [(name_ranks(ranks), action, site) for (action, site), ranks in folded.items()]
        who_width = max((len(who) for who, _, _ in rows), default=0)
        action_width = max((len(action) for _, action, site in rows if site), default=0)
        lines = [f"{self.kind}: {self.headline}"]
        lines += [
            f"  {who:<{who_width}}   {action:<{action_width}}   {site or ''}".rstrip()
            for who, action, site in rows
        ]
        lines += [f"  {line}" for note in self.notes for line in note.splitlines()]
        return "\n".join(lines)


def fold_findings(findings: Mapping[int, Finding]) -> tuple[Finding, list[int]]:
    """The lowest rank's finding, joined by those that other ranks made at the same lines."""

    def gist(finding: Finding) -> tuple[str, list[Site | None]]:
        return finding.kind, [line.site for line in finding.evidence]

    first = findings[min(findings)]
    ranks = [rank for rank in sorted(findings) if gist(findings[rank]) == gist(first)]
    headline = first.headline.replace(f"rank {ranks[0]} ", f"{name_ranks(ranks)} ", 1)
    evidence = [line for rank in ranks for line in findings[rank].evidence]
    return replace(first, headline=headline, evidence=evidence), ranks


class RankFailure(AssertionError):
    """A run on several ranks failed. `kind` is a finding kind, or "error" for an exception."""

    def __init__(self, kind: str, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(kind, message, tuple(ranks))
        self.kind = kind
        self.message = message
        self.ranks = tuple(ranks)

    def __str__(self) -> str:
        return self.message
