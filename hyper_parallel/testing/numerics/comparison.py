"""Judge one rank's activations, each beside the part of the reference's that it stands for."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from hyper_parallel.testing.numerics import gates
from hyper_parallel.testing.numerics.alignment import Activation, counterpart
from hyper_parallel.testing.numerics.diagnosis import diagnose, factor
from hyper_parallel.testing.numerics.divergence import exchange
from hyper_parallel.testing.numerics.drift import OutputDrift, output_drift
from hyper_parallel.testing.numerics.floors import MODULE_FLOOR, root_mean_square
from hyper_parallel.testing.numerics.naming import with_parents
from hyper_parallel.testing.numerics.precision import dtype_rtol, policy_rtol
from hyper_parallel.testing.numerics.recording import Output, Place, Recording
from hyper_parallel.testing.numerics.tensors import difference, distance, norm, read
from hyper_parallel.testing.numerics.updates import drift_rtol


class Verdict(NamedTuple):
    """On an output, its gradient, or a parameter's. They sort as the reference ran."""

    backward: bool
    time: int
    place: Place
    parameter: str
    complaint: str
    # The output's norm, if it may be only one term of a sum that the module's caller takes.
    term: float | None = None


class Match(NamedTuple):
    """A right output, whose gradient is still to be judged. `run` counts the forward passes."""

    gradient_time: int
    place: Place
    run: int
    part: Activation
    expected: Activation
    whole: Activation


def _activation(output: Output) -> Activation:
    gradient = None if output.gradient is None else read(output.gradient)
    return Activation(read(output.value), gradient)


def _shared_places(wanted: Recording, held: Recording) -> list[Place]:
    """What ran in both models, less the modules of which a pipeline stage has only a part."""
    here = {name for name, _ in held.outputs if not isinstance(held.modules[name], nn.Identity)}
    elsewhere = set().union(*exchange(here).values()) - here
    partial = {outer for name in elsewhere for outer in with_parents(name)}
    return sorted(p for p in held.outputs.keys() & wanted.outputs.keys() if p[0] not in partial)


class Comparison:
    """Every rank makes one, and takes all its verdicts."""

    def __init__(
        self, wanted: Recording, held: Recording, rtol: float | None, atol: float | None
    ) -> None:
        self.wanted, self.held = wanted, held
        self.places = _shared_places(wanted, held)
        self.passes = min((len(held.outputs[place]) for place in self.places), default=1)
        self.split = self._batch_is_split()
        firsts = [calls[0].value for run in (held, wanted) for calls in run.outputs.values()]
        found = [dtype_rtol(value.dtype) for value in firsts]
        precision = max([*found, *map(policy_rtol, held.modules.values())], default=0.0)
        data = [norm(read(calls[0].value)) for calls in list(wanted.outputs.values())[:4]]
        precisions, splits, datas = zip(
            *exchange((precision, self.split, data)).values(), strict=True
        )
        self.rtol, self.atol = max(precisions) if rtol is None else rtol, atol
        self.defaults = rtol is None and atol is None
        self.drift = OutputDrift(0.0, {})
        if self.defaults:
            self.drift = output_drift(wanted.model, held.model, self.rtol)
        # Otherwise a parameter's gradient depends on a reduction that may be yet to come.
        self.one_batch = not any(splits) and all(other == data for other in datas)
        self.group_sizes = [size for size in range(1, len(splits) + 1) if len(splits) % size == 0]

    def _shapes(self, place: Place) -> tuple[torch.Size, torch.Size]:
        return self.held.outputs[place][0].value.shape, self.wanted.outputs[place][0].value.shape

    def _batch_is_split(self) -> bool:
        """Whether a forward pass here sees other samples or tokens than one of the reference."""
        shaped = [place for place in self.places if len(self._shapes(place)[0]) > 0]
        if any(ours[:1] != theirs[:1] for ours, theirs in map(self._shapes, shaped)):
            return True
        last = max(shaped, key=lambda place: self.wanted.outputs[place][-1].time, default=None)
        return last is not None and len({shape[:-1] for shape in self._shapes(last)}) > 1

    def _cut_by_hand(self, name: str) -> bool:
        ours, theirs = (
            run.modules[name].parameters(recurse=False) for run in (self.held, self.wanted)
        )
        return [p.shape for p in ours] != [p.shape for p in theirs]

    def _allowed(self, expected: torch.Tensor, around: list[torch.Tensor], drift: float) -> float:
        """`expected` has at least the noise of the tensors `around` it."""
        rtol = self.rtol + drift_rtol(drift)
        floor = MODULE_FLOOR * rtol * root_mean_square(around) * math.sqrt(expected.numel())
        return (floor if self.atol is None else self.atol) + rtol * norm(expected)

    def _judge_output(
        self, name: str, actual: torch.Tensor, expected: torch.Tensor, whole: torch.Tensor
    ) -> str:
        # Drift moves outputs less than gradients.
        allowed = self._allowed(expected, [whole], self.drift.matrices / 4)
        allowed += 2 * self.drift.offsets.get(name, 0.0) * math.sqrt(expected.numel())
        right = distance(actual, expected) <= allowed
        return "" if right else diagnose(actual, expected, allowed, self.group_sizes)

    def _judge_gradient(
        self, actual: torch.Tensor, expected: torch.Tensor, around: list[torch.Tensor], turn: float
    ) -> str:
        allowed = self._allowed(expected, around, self.drift.matrices)
        error = distance(actual, expected)
        if allowed < error < math.inf:
            parts = gates.split_error(difference(actual, expected), expected)
            error = parts.beyond(turn, norm(expected))
        return "" if error <= allowed else diagnose(actual, expected, allowed, self.group_sizes)

    def verdicts(self) -> Iterator[Verdict]:
        matches = []
        for place in self.places:
            outputs, originals = self.held.outputs[place], self.wanted.outputs[place]
            calls = [_activation(output) for output in originals]
            paired = len(outputs) == len(originals)
            for index, output in enumerate(outputs):
                part = _activation(output)
                if not part.value.numel() or (self.split and not part.value.dim()):
                    continue  # A loss over some of the batch has no counterpart.
                nearest = index * len(originals) // len(outputs)
                original, whole = originals[nearest], calls[nearest]
                complete = part.value.shape == whole.value.shape
                expected = whole
                if not (paired and complete):
                    expected = counterpart(part, [whole] if paired else calls, self.rtol, paired)
                complaint = self._judge_output(place[0], part.value, expected.value, whole.value)
                as_wide = part.value.shape[-1:] == whole.value.shape[-1:]
                term = norm(part.value) if as_wide and self._cut_by_hand(place[0]) else None
                yield Verdict(False, original.time, place, "", complaint, term)
                # An output that the whole batch shares gets only this rank's term of its gradient.
                if not complaint and not (self.split and complete):
                    run = index * self.passes // len(outputs)
                    matches.append(Match(original.gradient_time, place, run, part, expected, whole))
        flipped = max(exchange(max(map(_flipped, matches), default=0.0)).values())
        turn = gates.allowed_turn(self.rtol, flipped) if self.defaults else 0.0
        yield from self._gradient_verdicts(sorted(matches, key=lambda match: match[:3]), turn)
        if self.one_batch:
            yield from self._parameter_verdicts(turn)

    def _gradient_verdicts(self, matches: list[Match], turn: float) -> Iterator[Verdict]:
        """A mean over part of the batch scales all the gradients of that pass by one factor."""
        scales: dict[int, float] = {}
        for time, place, run, part, expected, whole in matches:
            if part.gradient is None or expected.gradient is None or whole.gradient is None:
                continue
            if self.split and run not in scales:
                scale = factor(part.gradient, expected.gradient)
                if 0 < scale < math.inf:
                    scales[run] = scale
            gradient = part.gradient / scales.get(run, 1.0)
            complaint = self._judge_gradient(gradient, expected.gradient, [whole.gradient], turn)
            yield Verdict(True, time, place, "", complaint)

    def _parameter_verdicts(self, turn: float) -> Iterator[Verdict]:
        for name, place in {place[0]: place for place in reversed(self.places)}.items():
            ours, theirs = (run.new_gradients(name) for run in (self.held, self.wanted))
            pairs = {key: (read(ours[key]), read(theirs[key])) for key in ours if key in theirs}
            if len(set(self._shapes(place))) > 1 or self._cut_by_hand(name):
                continue
            time = max(output.gradient_time for output in self.wanted.outputs[place])
            around = [expected for _, expected in pairs.values()]
            for key, pair in pairs.items():
                yield Verdict(True, time, place, key, self._judge_gradient(*pair, around, turn))


def _flipped(match: Match) -> float:
    (value, gradient), (expected, expected_gradient) = match.part, match.expected
    if gradient is None or expected_gradient is None:
        return 0.0
    return gates.flipped_in_output((value > 0) != (expected > 0), gradient, expected_gradient)
