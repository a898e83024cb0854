"""Decide which of a model's tensors lie further from the reference than rounding can explain."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import nn

from hyper_parallel.testing.numerics import gates, patterns
from hyper_parallel.testing.numerics.divergence import exchange
from hyper_parallel.testing.numerics.entries import Entry, Key
from hyper_parallel.testing.numerics.precision import RTOL, dtype_rtol, is_narrow
from hyper_parallel.testing.numerics.reference import Reference
from hyper_parallel.testing.numerics.tensors import difference, distance, norm
from hyper_parallel.testing.numerics.updates import drift_rtol, sign_noise

# The names of optimizer states that hold squares, and so have twice the noise, end in these.
_SQUARES = ("_sq", "square_avg", "sum", "_var", "variance", "acc_delta")
# Rprop's and RMSprop's states that follow the gradient's sign, as the value does.
_BY_SIGN = ("step_size", "prev", "momentum_buffer")


class Fault(NamedTuple):
    allowed: float
    replicas_differ: bool


class Measure(NamedTuple):
    """One copy of one tensor, beside the reference.

    `allowed` is the plain tolerance. What optimizers and gates add to it can be judged only with
    the other ranks' measures, and `limit` holds whatever they add.
    """

    key: Key
    error: float
    size: float
    floor: float
    allowed: float
    fingerprint: tuple[float, float]
    is_vector: bool
    family: str | None
    # The rest is set only where the defaults have a say.
    limit: float = math.inf
    unexplained: gates.Error | None = None
    flipped: float = 0.0


class Drift(NamedTuple):
    """The largest relative difference among the matrices that each family steps."""

    adam: float = 0.0
    muon: float = 0.0


def _drift(measures: list[Measure], family: str) -> float:
    shares = (
        m.error / m.size for m in measures if m.family == family and not m.is_vector and m.size
    )
    return max(filter(math.isfinite, shares), default=0.0)


def _flipped(measures: list[Measure]) -> float:
    """The largest turn that flipped gates made. They show in a layer's bias as in its weight."""
    shares = {m.key: m.error / m.size for m in measures if m.size}
    turns = [0.0]
    for measure in (measure for measure in measures if measure.flipped):
        bias = measure.key._replace(name=measure.key.name.removesuffix("weight") + "bias")
        if bias.role == "value" or shares.get(bias, math.inf) > measure.flipped / 10:
            turns.append(measure.flipped)
    return max(turns)


class Tolerance:
    """`precision` is the default `rtol` of the coarsest dtype in use. `modules` may have gates."""

    def __init__(
        self,
        modules: list[nn.Module],
        wanted: list[Entry],
        held: list[Entry],
        precision: float,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        self.precision, self.rtol, self.atol = precision, rtol, atol
        # A stricter `rtol` narrows the default `atol`. A laxer one does not widen it.
        self.noise = precision if rtol is None else min(rtol, precision)
        self.choices_flip = rtol is None and gates.choices_flip(modules, precision)
        self.gated = self.choices_flip or any(map(gates.has_gate, modules))
        turn = gates.allowed_turn(precision, math.inf) if self.choices_flip else 0.0
        self.reference = Reference(wanted, held, self.noise, turn)

    def faults(self, entries: list[Entry]) -> dict[Key, Fault]:
        """The wrong ones of this rank's tensors. Every rank calls this."""
        measures = [self._measure(entry) for entry in entries]
        everyones = [measure for found in exchange(measures).values() for measure in found]
        fingerprints = defaultdict(set)  # By the reference's norm too: each rank may have its own.
        for measure in everyones:
            fingerprints[measure.key, measure.size].add(measure.fingerprint)
        drift = Drift(_drift(everyones, "adam"), _drift(everyones, "muon"))
        flipped = math.inf if self.choices_flip else _flipped(everyones)
        faults = {}
        for measure in measures:
            allowed, error = measure.allowed, measure.error
            # Replicas that were given one gradient make one update, however noisy it is.
            differ = len(fingerprints[measure.key, measure.size]) > 1
            if error > measure.limit:
                allowed = min(allowed, measure.limit)
            elif error > allowed and measure.unexplained and not differ:
                felt = drift if self._feels_drift(measure.key) else Drift()
                allowed += self._magnified(measure, measure.unexplained.elements, felt, flipped)
                turn = gates.allowed_turn(self.precision, flipped, felt.muon)
                # A bias's gradient adds up the noise of every token.
                floor = measure.floor * (3 if measure.is_vector else 1)
                error = measure.unexplained.beyond(turn, max(measure.size, floor))
            if not error <= allowed:
                faults[measure.key] = Fault(allowed, differ)
        return faults

    def _default_rtol(self, entry: Entry) -> float:
        dtype = (entry.owner if entry.tensor is None else entry.tensor).dtype
        if not dtype_rtol(dtype) or entry.key.state_key == "step":
            return 0.0
        squares = entry.key.state_key.endswith(_SQUARES)
        return max(self.precision, dtype_rtol(dtype)) * (2 if squares else 1)

    def _measure(self, entry: Entry) -> Measure:
        key = entry.key
        actual, expected = self.reference.pair(entry)
        error, size = distance(actual, expected), norm(expected)
        default = self._default_rtol(entry)
        rtol = default if self.rtol is None else self.rtol
        floor = self.reference.floor(key) * math.sqrt(expected.numel())
        least = max(floor, self.reference.cancelled(key) * math.sqrt(expected.numel()))
        allowed = min(rtol, default) * least if self.atol is None else self.atol
        allowed += rtol * size if size else 0.0  # `rtol` may be infinite.
        fingerprint = norm(actual), float(actual.nan_to_num().sum())
        update = self.reference.updates.get(key.name) if key.role == "value" else None
        family = update.family if update else None
        measure = Measure(key, error, size, floor, allowed, fingerprint, expected.dim() < 2, family)
        if self.atol is not None or not default or error in (0, math.inf):
            return measure
        limit = math.inf
        if key.role in ("gradient", "state"):
            plain = rtol * size + min(rtol, RTOL[torch.float32]) * floor
            if error > plain:
                limit = patterns.whole_limit(actual, expected, plain)
            if error > allowed and not self._follows_signs(key):
                limit = min(limit, patterns.shard_limit(actual, expected, allowed))
            if error > allowed and key.role == "gradient":
                limit = min(limit, patterns.element_limit(actual, expected, allowed))
        elif update:
            limit = update.limit(actual, entry.tensor.dtype, error)
        measure = measure._replace(limit=limit if self.rtol is None else max(limit, rtol * size))
        # A flip that is within the tolerance here may be beyond it further back.
        if error <= allowed / gates.SPREAD:
            return measure
        errors = difference(actual, expected)
        unexplained = self._unexplained(key, errors, expected)
        flipped = 0.0
        if self.gated and self.rtol is None:
            if unexplained.across:
                flipped = gates.flipped_in_weight(errors, expected, self.precision)
            elif update and not is_narrow(self.precision) and (start := update.start) is not None:
                flipped = gates.flipped_in_weight(errors, expected - start, self.precision)
        return measure._replace(unexplained=unexplained, flipped=flipped)

    def _feels_drift(self, key: Key) -> bool:
        update = self.reference.updates.get(key.name)
        return update is None or update.drifted(key.role)

    def _follows_signs(self, key: Key) -> bool:
        update = self.reference.updates.get(key.name)
        return key.state_key in _BY_SIGN and update is not None and update.family == "adam"

    def _unexplained(self, key: Key, error: torch.Tensor, expected: torch.Tensor) -> gates.Error:
        updates = self.reference.updates
        if key.role == "value" and key.name in updates:
            error = updates[key.name].unexplained(error, self.gated)
        elif self._follows_signs(key):
            error = error * ~updates[key.name].noisy
        elif key.role in ("gradient", "state") and self.rtol is None:
            return gates.split_error(error, expected)
        elif key.name.endswith("running_mean"):
            # It follows the bias before it, whose gradient is only noise.
            reach = max((u.reach for u in updates.values() if u.family == "adam"), default=0.0)
            error = (error.abs() - 2 * reach).clamp(min=0)
        return gates.Error(norm(error), 0.0, error.numel())

    def _magnified(self, measure: Measure, count: float, drift: Drift, flipped: float) -> float:
        """What optimizers add to the tolerance of a tensor of `count` elements."""
        if measure.key.role == "value":
            update = self.reference.updates.get(measure.key.name)
            return update.noise(self.noise, drift.muon, flipped) if update else 0.0
        share = drift_rtol(max(drift))
        if self._follows_signs(measure.key):
            share += sign_noise(self.noise, count) / math.sqrt(count)
        return share * (measure.size + measure.floor)
