"""Check a distributed model against the same model in one process."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import nn

from hyper_parallel.testing.findings import name_ranks
from hyper_parallel.testing.intercept import unobserved
from hyper_parallel.testing.numerics import steps, tolerance
from hyper_parallel.testing.numerics.divergence import divergence, exchange, listed
from hyper_parallel.testing.numerics.entries import ROLES, Entry, Key, leaf_optimizers, list_entries
from hyper_parallel.testing.numerics.explanation import explain
from hyper_parallel.testing.numerics.naming import named_parts
from hyper_parallel.testing.numerics.reference import Measure, Reference
from hyper_parallel.testing.numerics.tensors import is_dtensor, mesh_ranks


class Inventory(NamedTuple):
    """What one rank has. Each entry of `wanted` is one tensor's keys: several, if it is tied."""

    wanted: list[tuple[Key, ...]]
    held: list[Key]
    distributed: set[Key]
    precision: float


def assert_parity(
    reference: Any,
    model: Any,
    *,
    optimizers: tuple[Any, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise `Divergence` on every rank unless `model` matches `reference`. Every rank calls it.

    Parameters, gradients and buffers are matched by name, and each must lie within
    `atol + rtol * norm(reference)`. With `optimizers=(reference's, model's)`, so must their
    state. A rank may hold only part of the model.
    """
    tolerance.check_tolerances(rtol=rtol, atol=atol)
    if optimizers is not None and not (
        isinstance(optimizers, tuple | list) and len(optimizers) == 2
    ):
        raise TypeError("optimizers must be a pair: (the reference's optimizer, the model's)")
    reference_optimizer, optimizer = optimizers or ((), ())
    with unobserved(), torch.no_grad():
        wanted = list_entries(reference, reference_optimizer)
        held = list_entries(model, optimizer, like=wanted)
        for leaf in leaf_optimizers(reference_optimizer):
            steps.adopt(leaf)
        inventories = exchange(_inventory(wanted, held, _precision(model, wanted + held)))
        _check_names(inventories)
        standard = Reference(wanted, max(i.precision for i in inventories.values()), rtol, atol)
        # One order on all ranks, since gathering a DTensor is collective.
        entries = sorted(
            (entry for entry in held if _is_comparable(entry, standard, inventories)),
            key=lambda entry: entry.key,
        )
        measures = [standard.measure(entry) for entry in entries]
        limits = _exceeded(measures, standard)
        faults = exchange(limits)
        if any(faults.values()):
            order = [k for i in inventories.values() for keys in (*i.wanted, i.held) for k in keys]
            raise explain(standard, entries, faults, order)


def _precision(model: Any, entries: list[Entry]) -> float:
    """The coarsest arithmetic anywhere in the model leaves its noise everywhere in it."""
    found = [tolerance.policy_rtol(m) for _, m in named_parts(model) if isinstance(m, nn.Module)]
    travels = []
    for key, tensor, _ in entries:
        if key.role == "value":
            found.append(tolerance.dtype_rtol(tensor.dtype))
            travels.append(steps.travel_of(tensor))
        elif key.role == "gradient" and tensor is not None:
            found.append(tolerance.autocast_rtol(tensor))
    for samples in {id(t): t.samples for t in travels if t}.values():
        found += map(tolerance.autocast_rtol, samples)
    return max(found, default=0.0)


def _inventory(wanted: list[Entry], held: list[Entry], precision: float) -> Inventory:
    aliases = defaultdict(list)
    for key, _, owner in wanted:
        aliases[id(owner), key.role, key.state_key].append(key)
    return Inventory(
        [tuple(keys) for keys in aliases.values()],
        [entry.key for entry in held],
        {entry.key for entry in held if is_dtensor(entry.tensor)},
        precision,
    )


def _check_names(inventories: dict[int, Inventory]) -> None:
    wanted = dict.fromkeys(keys for i in inventories.values() for keys in i.wanted)
    if not wanted:
        raise ValueError("the reference has no parameters or buffers to compare")
    anywhere = {key for inventory in inventories.values() for key in inventory.held}
    strangers: dict[str, list[int]] = {}
    for rank, inventory in inventories.items():
        known = {key for keys in inventory.wanted for key in keys}
        for key in inventory.held:
            if key.role == "value" and key not in known:
                strangers.setdefault(key.name, []).append(rank)
    lost = [keys[0] for keys in wanted if anywhere.isdisjoint(keys)]
    lost = sorted(
        (k for k in lost if k.role in ("value", "state")), key=lambda k: ROLES.index(k.role)
    )
    notes = []
    if names := listed(key.name for key in lost if key.role == "value"):
        notes.append(f"On no rank: {names}")
    if strangers:
        notes.append(f"Not in the reference: {listed(strangers)}")
        notes.append("To give a part its name in the reference, pass a dict: {'layers.2': layer}.")
    if lost and lost[0].role == "value":
        raise divergence(f"{lost[0].name}: the reference has it, and no rank does", notes=notes)
    for name, ranks in strangers.items():
        raise divergence(f"{name}: on {name_ranks(ranks)}, and not in the reference", notes=notes)
    if lost:
        raise divergence(f"{lost[0].name}: the reference's optimizer steps it, and no rank's does")


def _is_comparable(entry: Entry, standard: Reference, inventories: dict[int, Inventory]) -> bool:
    if entry.key.role == "buffer" and entry.key not in standard.entries:
        return False
    # Where a rank lacks its shard of a gradient, that rank reports it. The others would hang.
    peers = mesh_ranks(entry.tensor) if is_dtensor(entry.tensor) else []
    return all(entry.key in inventories[r].distributed for r in peers if r in inventories)


def _exceeded(measures: list[Measure], standard: Reference) -> dict[Key, tuple[float, bool]]:
    """For each wrong tensor of this rank: its tolerance, and whether its replicas differ."""
    fingerprints = defaultdict(set)  # By the reference's norm too: each rank may have its own.
    drift: dict[str | None, float] = defaultdict(float)
    for others in exchange(measures).values():
        for measure in others:
            fingerprints[measure.key, measure.size].add(measure.fingerprint)
            if measure.size and math.isfinite(measure.error):
                family = measure.drift_from
                drift[family] = max(drift[family], measure.error / measure.size)
    limits = {}
    for measure in measures:
        allowed, error = measure.allowed, measure.error
        # Replicas that were given one gradient make one update, however noisy it is.
        disagree = len(fingerprints[measure.key, measure.size]) > 1
        if error > allowed and not disagree:
            allowed += standard.magnified(measure, drift)
            error = standard.remaining_error(measure, drift)
        if not error <= allowed:
            limits[measure.key] = allowed, disagree
    return limits
