"""The dtypes that a unit computes and reduces in, and where it keeps its shards."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """Shards, their gradients and so the optimizer always keep the parameters' own dtype.

    `param_dtype` is that of the gathered parameters, and of floating-point inputs if
    `cast_forward_inputs`. Gradients are summed in `reduce_dtype`, by default `param_dtype`.
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True

    def __post_init__(self) -> None:
        for name in ("param_dtype", "reduce_dtype", "output_dtype"):
            dtype = getattr(self, name)
            if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
                raise ValueError(f"{name} must be a floating-point dtype or None, got {dtype!r}")


@dataclass(frozen=True)
class OffloadPolicy:
    """Shards stay on the device."""


@dataclass(frozen=True)
class CPUOffloadPolicy(OffloadPolicy):
    """Shards and their gradients live in host memory, where the optimizer then runs."""

    pin_memory: bool = True
