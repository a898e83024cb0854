"""How far optimizers have let two right models drift apart, and so their activations."""

import math
from typing import Any, NamedTuple

from hyper_parallel.testing.numerics.divergence import exchange
from hyper_parallel.testing.numerics.entries import list_entries
from hyper_parallel.testing.numerics.naming import modules_of
from hyper_parallel.testing.numerics.recording import Recording
from hyper_parallel.testing.numerics.steps import history_of
from hyper_parallel.testing.numerics.tensors import distance, norm
from hyper_parallel.testing.numerics.tolerance import Tolerance


class OutputDrift(NamedTuple):
    """`matrices` is relative. `offsets` are by module, for each element: its bias's drift."""

    matrices: float
    offsets: dict[str, float]


def output_drift(reference: Recording, model: Any, precision: float) -> OutputDrift:
    """Only parameters that `assert_parity` would accept count. Every rank calls this."""
    wanted = list_entries(reference.model, ())
    if not any(exchange(any(history_of(entry.owner) for entry in wanted)).values()):
        return OutputDrift(0.0, {})
    tolerance = Tolerance(modules_of(reference.model), wanted, [], precision)
    standard = tolerance.reference
    values = [e for e in list_entries(model, ()) if e.key.role == "value" and e.key in standard]
    values.sort(key=lambda entry: entry.key)
    faults = tolerance.faults(values)
    drift = 0.0
    offsets: dict[str, float] = {}
    for entry in values:
        actual, expected = standard.pair(entry)
        update = standard.updates.get(entry.key.name)
        if entry.key in faults or not update or update.family == "sgd" or not expected.any():
            continue
        error, module = distance(actual, expected), entry.key.name.rpartition(".")[0]
        if expected.dim() > 1:
            drift = max(drift, error / norm(expected))
        else:
            offsets[module] = max(offsets.get(module, 0.0), error / math.sqrt(expected.numel()))
    return OutputDrift(max(exchange(drift).values()), _passed_on(offsets, reference))


def _passed_on(offsets: dict[str, float], reference: Recording) -> dict[str, float]:
    """A module with no parameters of its own, such as a layer's parent, keeps the last offset."""
    passed, last = {}, 0.0
    for name, _ in reference.outputs:
        if any(True for _ in reference.modules[name].parameters(recurse=False)):
            last = offsets.get(name, 0.0)
        passed[name] = last
    return passed
