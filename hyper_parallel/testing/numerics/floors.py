"""The noise in a near-zero tensor, which has the size of its neighbours' noise."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch

from hyper_parallel.testing.numerics.tensors import norm

MODULE_FLOOR = 0.1
MODEL_FLOOR = 0.01


def root_mean_square(tensors: Iterable[torch.Tensor]) -> float:
    return _pooled([(norm(tensor), tensor.numel()) for tensor in tensors])


def _pooled(sizes: list[tuple[float, int]]) -> float:
    """The root mean square of all the elements of tensors with these norms and counts."""
    norms, counts = zip(*sizes, (0.0, 0), strict=True)
    return math.hypot(*norms) / math.sqrt(max(sum(counts), 1))


class Floors:
    """Of tensors that have like magnitudes, such as a model's gradients."""

    def __init__(self, named: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._modules = defaultdict(list)
        for name, tensor in named:
            self._modules[name.rpartition(".")[0]].append((norm(tensor), tensor.numel()))
        self._in_model = _pooled([size for sizes in self._modules.values() for size in sizes])

    def __getitem__(self, name: str) -> float:
        """An element of this tensor has at least the rounding noise of a number of this size."""
        in_module = _pooled(self._modules.get(name.rpartition(".")[0], []))
        return max(MODULE_FLOOR * in_module, MODEL_FLOOR * self._in_model)
