"""What optimizers make of rounding noise, and what they cannot make of it.

Adam and Muon normalise their updates, so they turn noise into differences as large as the
learning rate. But noise gives an update no other length, and leaves most of its direction.
"""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass

import torch

from hyper_parallel.testing.numerics.floors import Floors
from hyper_parallel.testing.numerics.gates import allowed_turn
from hyper_parallel.testing.numerics.patterns import element_limit
from hyper_parallel.testing.numerics.precision import RTOL, dtype_rtol
from hyper_parallel.testing.numerics.steps import History
from hyper_parallel.testing.numerics.tensors import distance, finite, norm, read, widened

# Gradients taken at parameters that differ by d (relative) differ by up to this many times d.
_DRIFT_GAIN = 20.0
_MAX_DRIFT_RTOL = 0.3
# As shares of the update: how much longer or shorter it may be, and how far off in all.
_MAX_STRETCH = 0.15
_MAX_DETOUR = 0.6


def drift_rtol(drift: float) -> float:
    return min(_DRIFT_GAIN * drift, _MAX_DRIFT_RTOL)


def sign_noise(rtol: float, count: float) -> float:
    """The error of `count` signs, of which a share of `rtol` flips. Among few, one is many."""
    return math.sqrt(rtol) * (math.sqrt(count) + 10)


@dataclass
class Update:
    """What the steps so far did to one of the reference's parameters."""

    value: torch.Tensor
    gradient: torch.Tensor | None
    history: History
    # The furthest that a normalised update can have moved one element.
    reach: float
    # Below these, an element of the first gradient, or of the present one, is only noise.
    thresholds: tuple[float, float]

    @property
    def family(self) -> str:
        """A Muon that takes vectors steps them as Adam does."""
        family = self.history.travel.family
        return "adam" if family == "muon" and self.value.dim() < 2 else family

    @property
    def steps(self) -> int:
        return len(self.history.travel.rates)

    @property
    def start(self) -> torch.Tensor | None:
        return None if self.history.start is None else read(self.history.start)

    @functools.cached_property
    def noisy(self) -> torch.Tensor:
        """The elements whose gradient is only noise, as in the bias of attention's keys."""
        gradients = self.history.gradient, self.gradient
        for gradient, threshold in zip(gradients, self.thresholds, strict=True):
            # All zeros say nothing: the gradient may have been cleared, or be yet to come.
            if gradient is not None and (sizes := read(gradient).abs()).any():
                return sizes <= threshold
        return torch.tensor(self.value.dim() == 1, device="cpu")

    def drifted(self, role: str) -> bool:
        """Whether this role may have seen a gradient that was taken after a step."""
        if self.steps > 1 or role != "gradient" or self.gradient is None:
            return self.steps > 1
        first = self.history.gradient
        return first is None or distance(read(first), read(self.gradient)) > 0

    def unexplained(self, error: torch.Tensor, gated: bool) -> torch.Tensor:
        """`error`, less the full steps in either direction that noisy elements take."""
        if self.family != "adam":
            return error
        noisy = self.noisy if gated else self.noisy & ~self._unused_rows()
        return (error.abs() - 2 * self.reach * noisy).clamp(min=0)

    def _unused_rows(self) -> torch.Tensor:
        """Those of an embedding get no gradient at all, so no noise. A flip could wake a ReLU's."""
        gradients = [read(g) for g in (self.history.gradient, self.gradient) if g is not None]
        if self.value.dim() != 2 or self.value.is_complex() or not gradients:
            return torch.tensor(False, device="cpu")
        return ~torch.cat(gradients, dim=1).any(dim=1, keepdim=True)

    def noise(self, rtol: float, drift: float, flipped: float) -> float:
        """The norm of the difference that noise of `rtol` in the gradients makes in the rest."""
        if self.family == "sgd":
            start = self.start
            moved = 0.0 if start is None else norm(widened(self.value) - start)
            return allowed_turn(rtol, flipped) * moved
        rtol = max(rtol, min(flipped, RTOL[torch.bfloat16])) + drift_rtol(drift)
        count, travel = self.value.numel(), self.history.travel
        if self.family == "muon":
            step = 0.2 * math.sqrt(count) if travel.matches_adam else math.sqrt(len(self.value))
            return travel.total * step * self._muon_noise(rtol)
        if self.history.start is not None and self.history.gradient is not None:
            # The signs that the first step may flip are known: they are the noisy ones.
            rtol = min(rtol, (10 * rtol * self.steps) ** 2)
        return self.reach * sign_noise(rtol, count)

    def _muon_noise(self, rtol: float) -> float:
        """Muon rounds to bfloat16, and lifts that noise wherever the gradient is weak."""
        weak = 1.0
        if self.gradient is not None:
            gradient = finite(read(self.gradient)).flatten(1)
            weak = float((torch.linalg.svdvals(gradient) <= 0.01 * norm(gradient)).double().mean())
        noise = math.sqrt(rtol)
        return 0.05 + 0.3 * noise + math.sqrt(weak) * min(0.2 + 3 * noise, 1.0)

    def limit(self, actual: torch.Tensor, dtype: torch.dtype, error: float) -> float:
        """Less than `error` if `actual`, which was stored in `dtype`, took another update.

        In 16 bits a few steps are smaller than the tolerance for the value, so this looks at the
        steps alone.
        """
        coarser = max(dtype, self.value.dtype, key=dtype_rtol)
        slack = min(dtype_rtol(coarser), RTOL[torch.float32]) * norm(self.value)
        if error <= slack or (start := self.start) is None:
            return math.inf
        value = finite(widened(self.value))
        ours, theirs = (finite(tensor - start) * ~self.noisy for tensor in (actual, value))
        size, last_bits = norm(theirs), torch.finfo(coarser).eps * value.abs()
        # Single elements go astray: by rounding, or by a step in the other direction.
        step = self.reach if self.family == "adam" else float(finite(value - start).abs().max())
        slack += float(last_bits.max())
        if dtype != self.value.dtype:  # One of the two rounds small steps away.
            slack += (self.steps + 1) / 2 * norm(last_bits)
        if (
            self.family == "muon"
            and (one := element_limit(actual, value, slack + step / 10)) < error
        ):
            return one
        slack += step / 2
        stretch = _MAX_STRETCH * size + slack
        if _stretch(ours, theirs) * size > stretch:
            return min(stretch, error / 2)
        detour = _MAX_DETOUR * size + slack + norm(last_bits)
        return detour if norm(ours - theirs) > detour and self.family != "muon" else math.inf


def _stretch(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """How far from 1 the factor between the two must be, whichever of them holds the noise."""
    product = float((actual * expected).sum())
    if product <= 0:
        return float(not actual.any())
    return max(product / norm(expected) ** 2 - 1, 1 - norm(actual) ** 2 / product, 0.0)


def find_updates(
    values: dict[str, torch.Tensor],
    gradients: dict[str, torch.Tensor],
    histories: dict[str, History],
    rtol: float,
) -> dict[str, Update]:
    """The reference's, by name. Reach is measured: RMSprop's first step is ten times its rate."""
    reaches: dict[float, float] = defaultdict(float)
    for name, (travel, start, _) in histories.items():
        if start is not None and start.numel():
            moved = float(finite(read(values[name]) - read(start)).abs().max())
            reaches[travel.total] = max(reaches[travel.total], moved)
    first = Floors((name, h.gradient) for name, h in histories.items() if h.gradient is not None)
    present = Floors(gradients.items() if histories else ())

    def threshold(floors: Floors, name: str) -> float:
        return rtol * max(10 * floors[name], floors.cancelled(name, rtol))

    return {
        name: Update(
            values[name],
            gradients.get(name),
            history,
            reaches.get(history.travel.total, history.travel.total),
            (threshold(first, name), threshold(present, name)),
        )
        for name, history in histories.items()
    }
