"""Say how a tensor is wrong, in words that point at the usual cause."""

import math
from collections.abc import Collection, Mapping

import torch

from hyper_parallel.testing.numerics.tensors import distance, norm


def factor(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The multiple of `expected` that comes nearest to `actual`."""
    if actual.shape != expected.shape:
        return math.nan
    return float((actual * expected).sum() / expected.square().sum())


def _fit(actual: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """The factor, and the error that it leaves. A small factor must fit as much better."""
    scale = factor(actual, expected)
    return scale, distance(actual, scale * expected) / min(abs(scale), 1.0) if scale else math.inf


def _describe_factor(scale: float, group_sizes: Collection[int]) -> str:
    text = f"is {scale:.2f} times the reference"
    if abs(scale - 1) < 0.01 or abs(scale) < 0.1:
        text = f"is {scale:.6g} times the reference"
    for size in sorted(set(group_sizes) - {1}):
        if math.isclose(scale, size, rel_tol=0.02):
            return f"{text}, the size of the group: summed and not averaged?"
        if math.isclose(scale * size, 1, rel_tol=0.02):
            return f"{text}, one over the size of the group, {size}: averaged once too often?"
    return text


def diagnose(
    actual: torch.Tensor,
    expected: torch.Tensor,
    allowed: float,
    group_sizes: Collection[int],
    start: torch.Tensor | None = None,
) -> str:
    """A predicate for `actual`, which lies further than `allowed` from `expected`.

    `start` is where `expected` was before an optimizer moved it.
    """
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, and the reference {list(expected.shape)}"
    if expected.isnan().any():
        return "cannot be judged: the reference has NaN"
    if broken := int((~actual.isfinite() & (actual != expected)).sum()):
        return f"is NaN or infinite in {broken} of {actual.numel()} elements"
    if actual.numel() == 1 and float(expected) == float(expected.round()):
        return f"is {float(actual):.9g}, and the reference {float(expected):.9g}"
    if start is not None and torch.equal(actual, start):
        return "was never updated"
    error, size = distance(actual, expected), norm(expected)
    if not actual.any():
        return f"is all zeros, and the reference has norm {size:.3g}"
    if not size:
        return f"has norm {norm(actual):.3g}, and the reference is all zeros"
    # An explanation must leave only a small part of the error.
    (scale, left), rest = _fit(actual, expected), 0.05 * error
    step_scale, step_left = math.nan, math.inf
    if start is not None and start.any():
        step_scale, step_left = _fit(actual - start, expected - start)
    if left <= max(rest, allowed) and not step_left <= left + rest:
        return _describe_factor(scale, group_sizes)
    if _is_permutation(actual, expected, min(rest, max(allowed, 1e-6 * size))):
        return "has the right elements in the wrong places: the shards are permuted"
    if step_left <= 0.6 * error:  # A second step was taken from another point, so it fits less.
        return f"has had an update that {_describe_factor(step_scale, group_sizes)}"
    share = f"{error / size:.3g} of its norm ({allowed / size:.2g} is allowed)"
    return f"differs from the reference by {share}"


def _is_permutation(actual: torch.Tensor, expected: torch.Tensor, allowed: float) -> bool:
    """Any two large samples of one distribution are close once sorted, so ask for more.

    Either the values are the same to many digits, or the rows or columns are.
    """
    if distance(actual.flatten().sort().values, expected.flatten().sort().values) > allowed:
        return False
    return allowed <= 1e-3 * norm(expected) or any(
        distance(actual.sort(dim).values, expected.sort(dim).values) <= allowed
        for dim in range(actual.dim())
    )


def differing_replicas(digests: Mapping[int, bytes]) -> list[list[int]]:
    """The ranks in classes of equal values, ordered by their lowest rank."""
    classes: dict[bytes, list[int]] = {}
    for rank in sorted(digests):
        classes.setdefault(digests[rank], []).append(rank)
    return list(classes.values())


def name_replicas(classes: list[list[int]]) -> str:
    return f"replicas {classes[0][0]} and {classes[1][0]} differ"
