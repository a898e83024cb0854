"""Choose the culprit among the tensors that failed a parity check, and describe it."""

import math
from typing import NamedTuple

from hyper_parallel.testing.findings import Evidence, name_ranks
from hyper_parallel.testing.numerics import diagnosis
from hyper_parallel.testing.numerics.divergence import (
    Divergence,
    divergence,
    exchange,
    listed,
    own_rank,
)
from hyper_parallel.testing.numerics.entries import ROLES, Entry, Key
from hyper_parallel.testing.numerics.reference import Reference
from hyper_parallel.testing.numerics.tensors import digest, distance, is_dtensor, own_elements
from hyper_parallel.testing.numerics.tolerance import Fault

# Each rank's wrong tensors.
Faults = dict[int, dict[Key, Fault]]


class Detail(NamedTuple):
    """One rank's view of one wrong tensor. `complaint` is empty where that view is right."""

    complaint: str
    in_own_shard: bool
    digest: bytes
    factor: float


def explain(
    standard: Reference, entries: list[Entry], faults: Faults, order: list[Key]
) -> Divergence:
    """Every rank calls this, and gets the same message."""
    found = {key for limits in faults.values() for key in limits}
    wrong = sorted(
        (k for k in dict.fromkeys(order) if k in found), key=lambda k: ROLES.index(k.role)
    )
    culprit = _culprit(wrong, faults, standard)
    keys = [key for key in wrong if key.name == culprit]
    details = exchange([(e.key, _detail(e, standard, faults)) for e in entries if e.key in keys])
    lines, evidence = [], []
    for key in keys:
        views = [(rank, d) for rank, found in details.items() for k, d in found if k == key]
        line, rows = _describe(key, views)
        lines.append(line)
        evidence += rows
    notes = [f"Also, {line}" for line in lines[1:]]
    for role in ROLES:
        if others := listed(k.name for k in wrong if k.role == role and k.name != culprit):
            notes.append(f"The {role} is wrong too in: {others}")
    return divergence(f"{culprit}: {lines[0]}", evidence, notes)


def _culprit(wrong: list[Key], faults: Faults, standard: Reference) -> str:
    """The first wrong tensor. After steps, which spread an error, replicas that differ lead."""
    if any(exchange(bool(standard.updates)).values()):
        split = {k for own in faults.values() for k, fault in own.items() if fault.replicas_differ}
        wrong = [key for key in wrong if key in split and key.role == "value"] or wrong
    return wrong[0].name


def _detail(entry: Entry, standard: Reference, faults: Faults) -> Detail:
    actual, expected = standard.pair(entry)
    mine = own_elements(entry.tensor)
    complaint, in_own_shard = "", True
    if entry.key in faults[own_rank()]:
        allowed = faults[own_rank()][entry.key].allowed
        sizes = {len(faults), sum(entry.key in limits for limits in faults.values())}
        if is_dtensor(entry.owner):
            mesh = entry.owner.device_mesh  # type: ignore[attr-defined]
            sizes |= {*mesh.shape, mesh.size(), len(faults) // mesh.size()} - {0}
        if entry.tensor is None:
            complaint = "is missing"
        elif distance(actual, expected) > allowed:
            update = standard.updates.get(entry.key.name) if entry.key.role == "value" else None
            start = update.start if update else None
            if update and update.family != "sgd":
                sizes = set()  # The update does not scale with the gradient.
            complaint = diagnosis.diagnose(actual, expected, allowed, sizes, start)
        if mine is not None and mine.shape == expected.shape:
            share = math.sqrt(mine.sum() / max(mine.numel(), 1))
            in_own_shard = distance(actual[mine], expected[mine]) > allowed * share
    return Detail(complaint, in_own_shard, digest(actual), diagnosis.factor(actual, expected))


def _describe(key: Key, views: list[tuple[int, Detail]]) -> tuple[str, list[Evidence]]:
    complaints = [(rank, detail) for rank, detail in views if detail.complaint]
    complaints = [view for view in complaints if view[1].in_own_shard] or complaints
    where = name_ranks(rank for rank, _ in complaints)
    classes = diagnosis.differing_replicas({rank: detail.digest for rank, detail in views})
    if len(classes) == 1 or len({detail.complaint for _, detail in complaints}) == 1:
        line = f"on {where}, {key.subject} {complaints[0][1].complaint}"
        rows = []
    else:
        line = f"on {where}, {key.subject} is wrong"
        rows = [Evidence(rank, f"{key.subject} {detail.complaint}") for rank, detail in complaints]
    if len(classes) > 1:
        line += f"; {diagnosis.name_replicas(classes)}"
        # Projections on the reference add up as the tensors themselves do.
        total = sum({detail.digest: detail.factor for _, detail in views}.values())
        if key.role == "gradient" and len(complaints) == len(views):
            for word, value in (("sum", total), ("mean", total / len(classes))):
                if math.isclose(value, 1, rel_tol=1e-3):
                    line += f", and their {word} fits the reference: never reduced?"
    return line, rows
