"""Rounding flips a ReLU whose input is next to zero, and a choice among near-equal values.

That turns gradients, and scales none.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from hyper_parallel.testing.numerics.precision import is_narrow
from hyper_parallel.testing.numerics.tensors import difference, norm

# A turn is a share of the gradient's norm. In a small batch, one flip makes a large one.
_MAX_UNSEEN_TURN = 0.15
_MAX_TURN = 0.5
# On its way back through the model, the error from a flip grows up to this many times.
SPREAD = 4
_SPREAD_IN_16_BITS = 1.5
# Among fewer units a flip is too rare to be the likely cause of a wrong row.
_FEWEST_UNITS = 64
_FEWEST_UNITS_IN_16_BITS = 8
_MOST_REROUTED = 0.25


class Error(NamedTuple):
    """The norms of the part of an error that counts in any case, and of the part that may turn."""

    along: float
    across: float
    # How many elements carry the tensor, as a Gaussian sample would count them.
    elements: float

    def beyond(self, turn: float, size: float) -> float:
        """What is left once a tensor of norm `size` may turn by `turn`."""
        turned = min(self.across, turn * size)
        if not turned:
            return math.hypot(self.along, self.across)
        # A turn changes the projection too: by its square, and by chance.
        leaked = turned * min(turned / size / 2 + 3 / math.sqrt(self.elements), 1.0)
        return math.hypot(max(self.along - leaked, 0.0), self.across - turned)


def split_error(error: torch.Tensor, expected: torch.Tensor) -> Error:
    size = norm(expected)
    if not size or not expected.isfinite().all():
        return Error(norm(error), 0.0, error.numel())
    along = float((error * expected).sum()) / size
    elements = min(3 / float((expected / size).pow(4).sum()), error.numel())
    return Error(abs(along), norm(error - along / size * expected), elements)


def allowed_turn(precision: float, flipped: float, drift: float = 0.0) -> float:
    """Gates always flip in 16 bits, and where Muon has let the matrices `drift` apart.

    Otherwise a flip must have been seen, in a gradient that it turned by `flipped`.
    """
    drifted = min(5 * math.sqrt(drift), _MAX_UNSEEN_TURN)
    if is_narrow(precision):
        return max(3 * precision, drifted, min(_SPREAD_IN_16_BITS * flipped, _MAX_TURN))
    return max(drifted, min(SPREAD * flipped, _MAX_TURN))


def _uses(module: nn.Module, *words: str) -> bool:
    """Whether `module` is named so, holds such a function, or calls one in its `forward`."""
    functions = [value for value in vars(module).values() if callable(value)]
    code = getattr(module.forward, "__code__", None)
    names = [getattr(function, "__name__", "") for function in (type(module), *functions)]
    text = " ".join(map(str, (*names, *(code.co_names if code else ())))).lower()
    return any(word in text for word in words)


def has_gate(module: nn.Module) -> bool:
    return _uses(module, "relu")


def routes(module: nn.Module) -> bool:
    """Whether `module` may choose experts for each token."""
    return _uses(module, "topk", "argmax")


def choices_flip(modules: Iterable[nn.Module], precision: float) -> bool:
    """In 16 bits, routers and max pooling meet ties all the time."""
    return is_narrow(precision) and any(routes(m) or _uses(m, "max_pool") for m in modules)


def error_beside_rerouted(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The distance without the tokens that differ most, which may have had other experts."""
    if actual.shape != expected.shape or not actual.dim() or not actual.isfinite().all():
        return math.inf
    errors = difference(actual, expected).norm(dim=-1).flatten()
    return norm(errors.sort().values[: int(len(errors) * (1 - _MOST_REROUTED))])


def flipped_in_weight(error: torch.Tensor, expected: torch.Tensor, precision: float) -> float:
    """The turn of a weight's gradient, if its error has the shape that flipped gates leave.

    One flip changes one sample's term in one unit's row: every element of it, and no other row.
    """
    narrow = is_narrow(precision)
    fewest = _FEWEST_UNITS_IN_16_BITS if narrow else _FEWEST_UNITS
    if expected.dim() < 2 or len(expected) < fewest or not norm(expected):
        return 0.0
    error, expected = error.flatten(1), expected.flatten(1)
    errors, sizes = error.norm(dim=1), expected.norm(dim=1)
    wrong = (errors > 3 * errors[sizes > 0].median()) & (errors > 0.1 * errors.max())
    rows = wrong.nonzero().flatten()
    if not len(rows) or norm(errors[wrong]) < 0.7 * norm(errors):
        return 0.0
    in_one_block = len(rows) > 2 and rows[-1] - rows[0] < 2 * len(rows)
    in_one_element = error.abs().max() > 0.9 * errors.max()
    mostly_lost = not narrow and norm(errors[wrong]) > 0.5 * norm(sizes[wrong])
    return 0.0 if in_one_block or in_one_element or mostly_lost else norm(errors) / norm(sizes)


def flipped_in_output(flips: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The turn of an output's gradient, in the elements where the outputs differ in sign."""
    sizes = norm(actual), norm(expected)
    return norm(actual[flips] / sizes[0] - expected[flips] / sizes[1]) if all(sizes) else 0.0
