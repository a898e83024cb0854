"""Find the first module whose output or gradient differs from the reference's."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hyper_parallel.testing.findings import Evidence, name_ranks
from hyper_parallel.testing.intercept import unobserved
from hyper_parallel.testing.numerics import tolerance
from hyper_parallel.testing.numerics.alignment import Activation, counterpart
from hyper_parallel.testing.numerics.diagnosis import diagnose, factor
from hyper_parallel.testing.numerics.divergence import divergence, exchange
from hyper_parallel.testing.numerics.recording import Output, Place, Recording
from hyper_parallel.testing.numerics.tensors import difference, distance, gathered, norm, widened
from hyper_parallel.testing.source import user_site


class Verdict(NamedTuple):
    """On one output or gradient. Verdicts sort in the order in which the reference ran."""

    backward: bool
    time: int
    place: Place
    complaint: str


@contextlib.contextmanager
def compare_activations(
    reference: Any, model: Any, *, rtol: float | None = None, atol: float | None = None
) -> Iterator[None]:
    """Run both models inside. On leaving, raise `Divergence` on every rank if they differed."""
    tolerance.check_tolerances(rtol=rtol, atol=atol)
    site = user_site()
    with Recording(reference) as wanted, Recording(model) as held:
        if not set(wanted.modules.values()).isdisjoint(held.modules.values()):
            raise ValueError("the reference and the model share modules: deepcopy one of them")
        wanted.start()
        held.start()
        yield
    with unobserved(), torch.no_grad():
        dtypes = {o.value.dtype for run in (wanted, held) for c in run.outputs.values() for o in c}
        defaults = rtol is None and atol is None
        if rtol is None:
            rtol = max(exchange(max(map(tolerance.dtype_rtol, dtypes), default=0.0)).values())
        verdicts = exchange(list(Comparison(wanted, held, rtol, atol, defaults).verdicts()))
    if not any(verdicts.values()):
        raise ValueError(
            "compare_activations saw no module run in both models: call both inside the block, "
            "uncompiled, and give their modules the same names"
        )
    wrong = [v for found in verdicts.values() for v in found if v.complaint]
    if not wrong:
        return
    first = min(wrong)
    complaints = {
        rank: v.complaint
        for rank, found in verdicts.items()
        for v in reversed(found)
        if v.complaint and (v.backward, v.place) == (first.backward, first.place)
    }
    right = [v for found in verdicts.values() for v in found if v.backward and v < first]
    culprit, subject = _blame(first, right)
    headline = f"{culprit}: on {name_ranks(complaints)}, {subject} {first.complaint}"
    evidence = (
        [Evidence(*row) for row in complaints.items()] if len(set(complaints.values())) > 1 else []
    )
    raise divergence(headline, evidence, site=site)


def _blame(first: Verdict, right: list[Verdict]) -> tuple[str, str]:
    """A gradient went wrong after the last module that it reached intact."""
    name, path = first.place
    own = name or "the model"
    if not first.backward:
        return own, f"the output{path}"
    around = [name[:end] for end, letter in enumerate(f"{name}.") if letter == "."]
    later = [v for v in right if v.place[0] not in ("", *around)]
    if not later:
        return own, f"the gradient of the output{path}"
    # A parent gets the same gradient just after its last child, which is the more exact name.
    names = [v.place[0] for v in sorted(later)]
    last = next(n for n in reversed(names) if not any(o.startswith(f"{n}.") for o in names))
    return last, f"the gradient is right at its output, but at the output{path} of {own} it"


def _activation(output: Output) -> Activation:
    gradient = None if output.gradient is None else widened(gathered(output.gradient))
    return Activation(widened(gathered(output.value)), gradient)


class Comparison:
    """One rank's outputs, each beside the part of the reference's that it stands for."""

    def __init__(
        self, wanted: Recording, held: Recording, rtol: float, atol: float | None, defaults: bool
    ) -> None:
        self.defaults = defaults
        self.wanted, self.held, self.rtol, self.atol = wanted, held, rtol, atol
        self.places = sorted(held.outputs.keys() & wanted.outputs.keys())
        self.passes = min((len(held.outputs[place]) for place in self.places), default=1)
        self.split = self._batch_is_split()
        sizes = range(1, (dist.get_world_size() if dist.is_initialized() else 1) + 1)
        self.group_sizes = [size for size in sizes if sizes[-1] % size == 0]

    def _shapes(self, place: Place) -> tuple[torch.Size, torch.Size]:
        return self.held.outputs[place][0].value.shape, self.wanted.outputs[place][0].value.shape

    def _batch_is_split(self) -> bool:
        """Whether a forward pass here sees other samples or tokens than one of the reference."""
        shaped = [place for place in self.places if len(self._shapes(place)[0]) > 0]
        if any(ours[:1] != theirs[:1] for ours, theirs in map(self._shapes, shaped)):
            return True
        last = max(shaped, key=lambda place: self.wanted.outputs[place][-1].time, default=None)
        return last is not None and len({shape[:-1] for shape in self._shapes(last)}) > 1

    def _may_be_partial(self, name: str) -> bool:
        """A layer whose weight was cut by hand yields terms that its caller has yet to add up."""
        ours, theirs = (
            run.modules[name].parameters(recurse=False) for run in (self.held, self.wanted)
        )
        return [p.shape for p in ours] != [p.shape for p in theirs]

    def _judge(
        self, actual: torch.Tensor, expected: torch.Tensor, whole: torch.Tensor, gated: bool = False
    ) -> str:
        typical = norm(whole) * math.sqrt(expected.numel() / max(whole.numel(), 1))
        atol = tolerance.MODULE_FLOOR * self.rtol * typical if self.atol is None else self.atol
        allowed = atol + self.rtol * norm(expected)
        error = distance(actual, expected)
        if gated and allowed < error < math.inf:
            error = tolerance.unexplained_by_gates(
                difference(actual, expected), expected, self.rtol
            )
        if error <= allowed:
            return ""
        return diagnose(actual, expected, allowed, self.group_sizes)

    def verdicts(self) -> Iterator[Verdict]:
        gradients = []
        for place in self.places:
            outputs, originals = self.held.outputs[place], self.wanted.outputs[place]
            calls = [_activation(output) for output in originals]
            paired = len(outputs) == len(originals)
            for index, output in enumerate(outputs):
                part = _activation(output)
                nearest = index * len(originals) // len(outputs)
                original, whole = originals[nearest], calls[nearest]
                complete = part.value.shape == whole.value.shape
                if not part.value.numel() or (self.split and not part.value.dim()):
                    continue  # A loss over some of the batch has no counterpart.
                expected = whole
                if not (paired and complete):
                    expected = counterpart(part, [whole] if paired else calls, self.rtol, paired)
                complaint = self._judge(part.value, expected.value, whole.value)
                if complaint and complete and self._may_be_partial(place[0]):
                    continue
                yield Verdict(False, original.time, place, complaint)
                # An output that the whole batch shares gets only this rank's term of its gradient.
                if not complaint and not (self.split and complete):
                    turn = index * self.passes // len(outputs)
                    gradients.append((original.gradient_time, place, turn, part, expected, whole))
        yield from self._gradient_verdicts(sorted(gradients, key=lambda row: row[:3]))

    def _gradient_verdicts(self, rows: list[Any]) -> Iterator[Verdict]:
        """A mean over part of the batch scales all the gradients of that pass by one factor."""
        scales: dict[int, float] = {}
        for time, place, turn, part, expected, whole in rows:
            if part.gradient is None or expected.gradient is None or whole.gradient is None:
                continue
            if self.split and turn not in scales:
                scale = factor(part.gradient, expected.gradient)
                if 0 < scale < math.inf:
                    scales[turn] = scale
            gradient = part.gradient / scales.get(turn, 1.0)
            yield Verdict(
                True,
                time,
                place,
                self._judge(gradient, expected.gradient, whole.gradient, self.defaults),
            )
