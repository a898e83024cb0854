"""The reference of a parity check, and how far a model's tensors may lie from it."""

import functools
import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from hyper_parallel.testing.numerics import tolerance
from hyper_parallel.testing.numerics.entries import Entry, Key
from hyper_parallel.testing.numerics.steps import travel_of
from hyper_parallel.testing.numerics.tensors import (
    difference,
    distance,
    gathered,
    is_dtensor,
    norm,
    widened,
)


class Measure(NamedTuple):
    """One copy of one tensor, beside the reference.

    `allowed` is the plain tolerance. The rest is for what optimizers magnify, which can be
    judged only with the other ranks' measures.
    """

    key: Key
    error: float
    allowed: float
    size: float
    fingerprint: tuple[float, float]
    unexplained: tuple[float, float]
    drift_from: str | None


def _kin(key: Key) -> tuple[str, str]:
    """Tensors of one kin have like magnitudes. Buffers go by their module's parameters."""
    return "value" if key.role == "buffer" else key.role, key.state_key


class Reference:
    def __init__(
        self, entries: list[Entry], precision: float, rtol: float | None, atol: float | None
    ) -> None:
        """`precision` is the default tolerance of the coarsest dtype in use."""
        self.precision, self.rtol, self.atol = precision, rtol, atol
        self.entries = {
            entry.key: entry._replace(tensor=gathered(entry.tensor))
            if is_dtensor(entry.tensor)
            else entry
            for entry in entries
        }
        sizes: dict[tuple[Any, str | None], list[tuple[float, int]]] = defaultdict(list)
        self._norms: dict[Key, float] = {}
        for key, tensor, _ in self.entries.values():
            if tensor is not None and key.role != "buffer":
                size = norm(widened(gathered(tensor))), tensor.numel()
                self._norms[key] = size[0]
                sizes[_kin(key), key.name.rpartition(".")[0]].append(size)
                sizes[_kin(key), None].append(size)
        self._rms = {place: tolerance.root_mean_square(found) for place, found in sizes.items()}
        travels = (travel_of(entry.owner) for entry in entries if entry.key.role == "value")
        self._adam_travel = max((t.total for t in travels if t and t.family == "adam"), default=0.0)

    def pair(self, entry: Entry) -> tuple[torch.Tensor, torch.Tensor]:
        """The model's tensor, gathered, and the reference's. A missing one is zeros."""
        tensor = entry.tensor
        reference = self.entries[entry.key].tensor if entry.key in self.entries else None
        found = [widened(gathered(t)) for t in (tensor, reference) if t is not None]
        zeros = torch.zeros(()).double().expand(found[0].shape if found else ())
        return zeros if tensor is None else found[0], zeros if reference is None else found[-1]

    def _noise(self, key: Key, rtol: float) -> float:
        """The rounding noise to expect in each element, however small the element is."""
        in_module = self._rms.get((_kin(key), key.name.rpartition(".")[0]), 0.0)
        in_model = self._rms.get((_kin(key), None), 0.0)
        noise = rtol * max(tolerance.MODULE_FLOOR * in_module, tolerance.MODEL_FLOOR * in_model)
        if key.state_key != "exp_avg":
            return noise
        # An average has its gradient's noise, also where Muon has the rest of the module.
        return max(noise, self._averaged_share * self._noise(Key(key.name, "gradient"), rtol))

    @functools.cached_property
    def _averaged_share(self) -> float:
        """How large Adam's averages are beside the gradients that they average."""
        averaged = [key for key in self.entries if key.state_key == "exp_avg"]
        averages = math.hypot(*(self._norms.get(key, 0.0) for key in averaged))
        gradients = math.hypot(*(self._norms.get(Key(k.name, "gradient"), 0.0) for k in averaged))
        return min(averages / gradients, 1.0) if gradients else 0.0

    def _default_rtol(self, entry: Entry) -> float:
        dtype = (entry.owner if entry.tensor is None else entry.tensor).dtype
        if not tolerance.dtype_rtol(dtype) or entry.key.state_key == "step":
            return 0.0
        squares = entry.key.state_key.endswith("_sq")
        return max(self.precision, tolerance.dtype_rtol(dtype)) * (2 if squares else 1)

    def measure(self, entry: Entry) -> Measure:
        key = entry.key
        actual, expected = self.pair(entry)
        error, size = distance(actual, expected), norm(expected)
        default = self._default_rtol(entry)
        rtol = default if self.rtol is None else self.rtol
        floor = self._noise(key, min(rtol, default)) * math.sqrt(expected.numel())
        allowed = (floor if self.atol is None else self.atol) + rtol * size
        unexplained = error, 0.0
        if allowed < error < math.inf and self.atol is None:
            unexplained = self._unexplained(key, actual, expected)
        travel = key.role == "value" and expected.dim() > 1 and travel_of(self.entries[key].owner)
        fingerprint = norm(actual), float(actual.nan_to_num().sum())
        family = travel.family if travel else None
        return Measure(key, error, allowed, size, fingerprint, unexplained, family)

    def _unexplained(
        self, key: Key, actual: torch.Tensor, expected: torch.Tensor
    ) -> tuple[float, float]:
        """The error that counts in any case, and the error that flipped gates may explain."""
        error = difference(actual, expected)
        if key.role == "value":
            noise = self._noise(Key(key.name, "gradient"), 10 * self.precision)
            owner = self.entries[key].owner
            noise = noise or tolerance.remembered_noise(owner, 10 * self.precision)
            error = tolerance.unexplained_by_adam(owner, error, noise)
        elif key.role != "buffer" and self.rtol is None:
            return tolerance.along_and_across(error, expected)
        elif key.name.endswith("running_mean"):
            # It follows the bias before it, whose gradient is only noise.
            error = (error.abs() - 2 * self._adam_travel).clamp(min=0)
        return norm(error), 0.0

    def remaining_error(self, measure: Measure, drift: dict[str | None, float]) -> float:
        muon = drift.get("muon", 0.0)
        return tolerance.unexplained_by_gates(
            *measure.unexplained, measure.size, self.precision, muon
        )

    def magnified(self, measure: Measure, drift: dict[str | None, float]) -> float:
        """What Adam and Muon add to the tolerance, given how far each one's matrices differ."""
        entry = self.entries.get(measure.key)
        if self.atol is not None or entry is None or not self._default_rtol(entry):
            return 0.0
        if measure.key.role == "value":
            return tolerance.update_noise(entry.owner, self.precision, drift.get("muon", 0.0))
        extra = tolerance.drift_rtol(max(drift.get("adam", 0.0), drift.get("muon", 0.0)))
        floor = self._noise(measure.key, extra) * math.sqrt(entry.owner.numel())
        return floor + extra * measure.size
