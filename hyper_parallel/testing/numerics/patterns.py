"""Errors that are faults however much noise is allowed: noise spreads, and turns a tensor.

Each function gives a limit. It is less than the tensors' distance if their error has its pattern.
"""

import math
from collections.abc import Iterator

import torch

from hyper_parallel.testing.numerics.gates import split_error
from hyper_parallel.testing.numerics.tensors import difference, norm

_FEWEST_ELEMENTS = 32
_FEWEST_TO_SPREAD = 64
_FEWEST_IN_A_ROW = 8
_SHARD_COUNTS = (2, 3, 4, 8)


def whole_limit(actual: torch.Tensor, expected: torch.Tensor, allowed: float) -> float:
    """One is the other, scaled by more than `allowed`."""
    if expected.numel() < _FEWEST_ELEMENTS or not expected.any():
        return math.inf
    along, across, _ = split_error(difference(actual, expected), expected)
    limit = allowed + 2 * across
    return limit if along > limit and 2 * across < norm(actual) else math.inf


def shard_limit(actual: torch.Tensor, expected: torch.Tensor, allowed: float) -> float:
    """The same for any block that may be one rank's. Here the factor may be zero."""
    limit = math.inf
    for ours, theirs in zip(_shards(actual), _shards(expected), strict=True):
        rows = difference(ours, theirs).reshape(len(ours), -1).norm(dim=1)
        error = norm(rows)
        if error > allowed and rows.max() < 2 / 3 * error:  # A flipped gate scales a single row.
            limit = min(limit, whole_limit(ours, theirs, allowed) if ours.any() else allowed)
    return limit


def element_limit(actual: torch.Tensor, expected: torch.Tensor, allowed: float) -> float:
    """One element is off by more than `allowed`, and by far more than all others together."""
    # A flipped gate changes one row, which in a bias or a narrow matrix looks like one element.
    if expected.numel() < _FEWEST_TO_SPREAD or expected[0].numel() < _FEWEST_IN_A_ROW:
        return math.inf
    errors = difference(actual, expected)
    peak = float(errors.abs().max())
    limit = allowed + 3 * math.sqrt(max(norm(errors) ** 2 - peak**2, 0.0))
    return limit if peak > limit else math.inf


def _shards(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    for dim in range(min(tensor.dim(), 2)):
        for count in _SHARD_COUNTS:
            yield from (s for s in tensor.chunk(count, dim) if s.numel() >= _FEWEST_ELEMENTS)
