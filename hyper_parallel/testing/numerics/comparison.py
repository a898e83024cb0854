"""Judge one rank's activations, each beside the part of the reference's that it stands for."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from hyper_parallel.testing.numerics import gates
from hyper_parallel.testing.numerics.alignment import Activation, Aligner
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
    """An output and its counterpart, at the reference's times. `run` counts the forward passes."""

    time: int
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
        self.choices_flip = self.defaults and gates.choices_flip(wanted.modules.values(), self.rtol)
        self.drift = OutputDrift(0.0, {})
        if self.defaults:
            self.drift = output_drift(wanted, held.model, self.rtol)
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

    def _allowed_output(self, name: str, expected: torch.Tensor, whole: torch.Tensor) -> float:
        # Drift moves outputs less than gradients.
        allowed = self._allowed(expected, [whole], self.drift.matrices / 4)
        return allowed + 2 * self.drift.offsets.get(name, 0.0) * math.sqrt(expected.numel())

    def _judge_gradient(
        self, actual: torch.Tensor, expected: torch.Tensor, around: list[torch.Tensor], turn: float
    ) -> str:
        allowed = self._allowed(expected, around, self.drift.matrices)
        error = distance(actual, expected)
        if allowed < error < math.inf:
            parts = gates.split_error(difference(actual, expected), expected)
            error = parts.beyond(turn, norm(expected))
        return "" if error <= allowed else diagnose(actual, expected, allowed, self.group_sizes)

    def _matches(self) -> Iterator[Match]:
        unmatched = []
        for place in self.places:  # One order on all ranks, since reading a DTensor is collective.
            calls = [_activation(output) for output in self.wanted.outputs[place]]
            for index, part in enumerate(map(_activation, self.held.outputs[place])):
                # A loss over some of the batch has no counterpart.
                if part.value.numel() and (part.value.dim() or not self.split):
                    unmatched.append((place, index, part, calls))
        # The inputs and the widest rows show best which samples a call was given.
        unmatched.sort(key=lambda found: -math.prod(found[2].value.shape[1:]))
        aligners: dict[int, Aligner] = defaultdict(lambda: Aligner(self.rtol))
        batches = [Activation(read(batch), None) for batch in self.wanted.inputs]
        for index, batch in enumerate(map(read, self.held.inputs) if batches else ()):
            allowed = self.rtol * norm(batch)
            aligners[index].counterpart(Activation(batch, None), batches, allowed, False)
        for place, index, part, calls in unmatched:
            count = len(self.held.outputs[place])
            nearest, paired = index * len(calls) // count, count == len(calls)
            expected = whole = calls[nearest]
            if not paired or part.value.shape != whole.value.shape:
                allowed = self._allowed_output(place[0], part.value, whole.value)
                pool = [whole] if paired else calls
                expected = aligners[index].counterpart(part, pool, allowed, paired)
            original, run = self.wanted.outputs[place][nearest], index * self.passes // count
            yield Match(original.time, original.gradient_time, place, run, part, expected, whole)

    def _output_verdict(self, match: Match) -> Verdict:
        name, actual, expected = match.place[0], match.part.value, match.expected.value
        allowed = self._allowed_output(name, expected, match.whole.value)
        right = distance(actual, expected) <= allowed
        complaint = "" if right else diagnose(actual, expected, allowed, self.group_sizes)
        as_wide = actual.shape[-1:] == match.whole.value.shape[-1:]
        term = norm(actual) if as_wide and self._cut_by_hand(name) else None
        return Verdict(False, match.time, match.place, "", complaint, term)

    def _rerouted(self, wrong: list[Match]) -> set[tuple[int, Place]]:
        """The outputs that are wrong only by tokens that rounding sent to another expert."""
        routers = {name for name, module in self.wanted.modules.items() if gates.routes(module)}
        excusable = set()
        for time, _, place, _, (actual, _), (expected, _), (whole, _) in wrong:
            allowed = self._allowed_output(place[0], expected, whole)
            if self.choices_flip and gates.error_beside_rerouted(actual, expected) <= allowed:
                excusable.add((time, place))
        seen = (time for time, (name, _) in excusable if routers.intersection(with_parents(name)))
        first = min(exchange(min(seen, default=math.inf)).values())
        return {found for found in excusable if found[0] >= first}

    def verdicts(self) -> Iterator[Verdict]:
        judged = [(match, self._output_verdict(match)) for match in self._matches()]
        rerouted = self._rerouted([match for match, verdict in judged if verdict.complaint])
        yield from (v for _, v in judged if (v.time, v.place) not in rerouted)
        # An output that the whole batch shares gets only this rank's term of its gradient.
        matches = [
            match
            for match, verdict in judged
            if not verdict.complaint
            and not (self.split and match.part.value.shape == match.whole.value.shape)
        ]
        flipped = max(exchange(max(map(_flipped, matches), default=0.0)).values())
        flipped = math.inf if self.choices_flip else flipped
        turn = gates.allowed_turn(self.rtol, flipped) if self.defaults else 0.0
        yield from self._gradient_verdicts(sorted(matches, key=lambda match: match[1:4]), turn)
        if self.one_batch:
            yield from self._parameter_verdicts(turn)

    def _gradient_verdicts(self, matches: list[Match], turn: float) -> Iterator[Verdict]:
        """A mean over part of the batch scales all the gradients of that pass by one factor."""
        scales: dict[int, float] = {}
        for _, time, place, run, part, expected, whole in matches:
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
