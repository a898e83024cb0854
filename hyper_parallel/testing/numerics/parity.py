"""Check a distributed model against the same model in one process."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch

from hyper_parallel.testing.findings import name_ranks
from hyper_parallel.testing.intercept import unobserved
from hyper_parallel.testing.numerics import precision
from hyper_parallel.testing.numerics.divergence import divergence, exchange, listed
from hyper_parallel.testing.numerics.entries import ROLES, Entry, Key, leaf_optimizers, list_entries
from hyper_parallel.testing.numerics.explanation import explain
from hyper_parallel.testing.numerics.naming import modules_of
from hyper_parallel.testing.numerics.reference import Reference
from hyper_parallel.testing.numerics.steps import adopt, history_of
from hyper_parallel.testing.numerics.tensors import is_dtensor, mesh_ranks
from hyper_parallel.testing.numerics.tolerance import Tolerance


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
    __tracebackhide__ = True
    precision.check_tolerances(rtol=rtol, atol=atol)
    if optimizers is not None and not (
        isinstance(optimizers, tuple | list) and len(optimizers) == 2
    ):
        raise TypeError("optimizers must be a pair: (the reference's optimizer, the model's)")
    reference_optimizer, optimizer = optimizers or ((), ())
    with unobserved(), torch.no_grad():
        wanted = list_entries(reference, reference_optimizer)
        held = list_entries(model, optimizer, like=wanted)
        for leaf in leaf_optimizers(reference_optimizer):
            adopt(leaf)
        coarsest = max(_precision(reference, wanted), _precision(model, held))
        inventories = exchange(_inventory(wanted, held, coarsest))
        _check_names(inventories)
        coarsest = max(inventory.precision for inventory in inventories.values())
        tolerance = Tolerance(modules_of(reference), wanted, held, coarsest, rtol, atol)
        standard = tolerance.reference
        # One order on all ranks, since gathering a DTensor is collective.
        entries = sorted(
            (entry for entry in held if _is_comparable(entry, standard, inventories)),
            key=lambda entry: entry.key,
        )
        faults = exchange(tolerance.faults(entries))
        if any(faults.values()):
            order = [k for i in inventories.values() for keys in (*i.wanted, i.held) for k in keys]
            raise explain(standard, entries, faults, order)


def _precision(model: Any, entries: list[Entry]) -> float:
    """The coarsest arithmetic anywhere in a model leaves its noise everywhere in it."""
    values = [entry.tensor for entry in entries if entry.key.role == "value"]
    for device in {value.device for value in values if value.device.type != "cpu"}:
        torch.get_device_module(device).synchronize(device)  # The step hook does not wait.
    first_gradients = [history.gradient for history in map(history_of, values) if history]
    gradients = [entry.tensor for entry in entries if entry.key.role == "gradient"]
    declared = [precision.policy_rtol(module) for module in modules_of(model)]
    declared += [precision.dtype_rtol(value.dtype) for value in values]
    return max([*declared, *map(precision.autocast_rtol, (first_gradients, gradients))])


def _inventory(wanted: list[Entry], held: list[Entry], coarsest: float) -> Inventory:
    aliases = defaultdict(list)
    for key, _, owner in wanted:
        aliases[id(owner), key.role, key.state_key].append(key)
    return Inventory(
        [tuple(keys) for keys in aliases.values()],
        [entry.key for entry in held],
        {entry.key for entry in held if is_dtensor(entry.tensor)},
        coarsest,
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
    if entry.key.role == "buffer" and entry.key not in standard:
        return False
    # Where a rank lacks its shard of a gradient, that rank reports it. The others would hang.
    peers = mesh_ranks(entry.tensor) if is_dtensor(entry.tensor) else []
    return all(entry.key in inventories[r].distributed for r in peers if r in inventories)
