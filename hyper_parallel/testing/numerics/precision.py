"""Find the coarsest arithmetic that a model used, and the default tolerance that goes with it."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from hyper_parallel.testing.numerics.tensors import local, on_host

RTOL = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}

_SAMPLED_MATRICES = 4
_SAMPLED_VALUES = 32


def check_tolerances(**tolerances: float | None) -> None:
    for name, value in tolerances.items():
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must be zero or more, got {value!r}")


def dtype_rtol(dtype: torch.dtype) -> float:
    """0 for integers. Types narrower than bfloat16 get their own step."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return RTOL.get(dtype.to_real()) or torch.finfo(dtype).eps


def is_narrow(rtol: float) -> bool:
    """Whether this is the tolerance of 16 bits or fewer."""
    return rtol >= RTOL[torch.float16]


def policy_rtol(module: nn.Module) -> float:
    """The tolerance for the dtypes in a sharded module's mixed-precision policy."""
    holders = [module, *vars(module).values()]
    if hasattr(module, "_get_fsdp_state"):
        holders.append(module._get_fsdp_state())  # type: ignore[operator]
    policies = [
        vars(holder).get(key)
        for holder in holders
        if hasattr(holder, "__dict__")
        for key in ("mp_policy", "_mp_policy", "mixed_precision")
    ]
    dtypes = [getattr(p, key, None) for p in policies for key in ("param_dtype", "reduce_dtype")]
    return max((dtype_rtol(d) for d in dtypes if isinstance(d, torch.dtype)), default=0.0)


def autocast_rtol(gradients: Sequence[torch.Tensor | None]) -> float:
    """The tolerance of the narrower dtype that a model's float32 gradients came from, if any."""
    # A bias's gradient can be all that cancellation left, which has as few bits.
    matrices = [g for g in gradients if g is not None and g.dtype == torch.float32 and g.dim() > 1]
    samples = [_sample(matrix) for matrix in matrices]
    # Hand-made values are short too, but unlike rounded ones they lie on one coarse grid.
    samples = [s for s in samples if len(s) >= 8 and (s * 64).frac().any()]
    if any(_fits(s, torch.bfloat16) for s in samples):
        return RTOL[torch.bfloat16]
    halves = [s for s in samples if len(s) == _SAMPLED_VALUES and _fits(s, torch.float16)]
    # Sums of bfloat16 values may fit float16 too, but seldom need its last bit.
    if halves and (torch.cat(halves).half().view(torch.int16) & 1).double().mean() > 0.28:
        return RTOL[torch.float16]
    spread = samples[:: math.ceil(len(samples) / _SAMPLED_MATRICES) or 1]
    return RTOL[torch.bfloat16] if any(map(_is_short_at_some_scale, spread)) else 0.0


def _fits(values: torch.Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(values.to(dtype).float(), values)


def _sample(gradient: torch.Tensor) -> torch.Tensor:
    """Some distinct magnitudes, from the smallest to the largest."""
    values = on_host(local(gradient)).flatten()[:1024].abs().unique()
    values = values[values.isfinite() & (values > 0)]
    return values[torch.linspace(0, len(values) - 1, min(len(values), _SAMPLED_VALUES)).long()]


def _is_short_at_some_scale(values: torch.Tensor) -> bool:
    """Whether one factor makes most values fit 16 bits, which 1.6% of float32 values do by chance.

    Sums of a few 16-bit terms do, also after averaging or clipping. The factor is found by taking
    one of the values to be a whole number of 11 bits.
    """
    values = values.double()
    factors = torch.arange(1024, 2048, device="cpu") / values[:: len(values) // 4, None][:4]
    mantissas, exponents = torch.frexp(factors.reshape(-1, 1) * values)
    digits = (mantissas * 2**16).round()
    short = (mantissas * 2**16 - digits).abs() <= 2**-7
    best = short.sum(dim=1).argmax()
    if short[best].sum() < max(8, len(values) * 2 / 3):
        return False
    whole = digits[best].long()
    last_bits = torch.ldexp((whole & -whole).double(), exponents[best])[short[best]]
    # On a grid, every second value ends in the grid's unit.
    return bool((last_bits == last_bits.min()).double().mean() < 0.2)
