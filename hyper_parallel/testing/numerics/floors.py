"""The noise in a near-zero tensor, which has the size of its neighbours' noise."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch

from hyper_parallel.testing.numerics.precision import is_narrow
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
        self._shapes = {}
        for name, tensor in named:
            self._shapes[name] = tensor.shape
            self._modules[name.rpartition(".")[0]].append((norm(tensor), tensor.numel()))
        self._in_model = _pooled([size for sizes in self._modules.values() for size in sizes])

    def __getitem__(self, name: str) -> float:
        """An element of this tensor has at least the rounding noise of a number of this size."""
        in_module = _pooled(self._modules.get(name.rpartition(".")[0], []))
        return max(MODULE_FLOOR * in_module, MODEL_FLOOR * self._in_model)

    def cancelled(self, name: str, rtol: float) -> float:
        """A higher floor, for the gradient of a matrix's bias in 16 bits.

        The samples' terms can cancel, as under balanced labels, and their noise stays. The
        matrix shows how large the terms were. Among few elements, noise can be far above its mean.
        """
        weight = self._shapes.get(name.removesuffix("bias") + "weight", ())
        if not is_narrow(rtol) or len(weight) < 2 or name not in self._shapes:
            return 0.0
        in_module = _pooled(self._modules[name.rpartition(".")[0]])
        return in_module * (1 + 3 / math.sqrt(max(self._shapes[name].numel(), 1)))
