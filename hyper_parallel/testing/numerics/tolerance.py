"""How large a difference rounding can explain."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from hyper_parallel.testing.numerics.steps import travel_of
from hyper_parallel.testing.numerics.tensors import gathered, is_dtensor, norm, widened

RTOL = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}

# Noise in a near-zero tensor has the size of its neighbours' noise. As shares of rtol:
MODULE_FLOOR = 0.1
MODEL_FLOOR = 0.01
# Gradients taken at parameters that differ by d (relative) differ by up to this many times d.
DRIFT_GAIN = 20.0
MAX_DRIFT_RTOL = 0.3
# In 16 bits, rounding flips some ReLU gates. That turns a gradient by up to this many times rtol.
GATE_NOISE = 3.0


def check_tolerances(**tolerances: float | None) -> None:
    for name, value in tolerances.items():
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must be zero or more, got {value!r}")


def dtype_rtol(dtype: torch.dtype) -> float:
    """0 for integers. Types narrower than bfloat16 get their own step."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return RTOL.get(dtype.to_real()) or torch.finfo(dtype).eps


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


def autocast_rtol(gradient: torch.Tensor) -> float:
    """The tolerance of the narrower dtype that a float32 gradient was computed in, if any."""
    # A bias's gradient can be all that cancellation left, which has as few bits.
    if gradient.dtype != torch.float32 or gradient.dim() < 2:
        return 0.0
    sample = gradient.to_local() if is_dtensor(gradient) else gradient  # type: ignore[attr-defined]
    sample = gathered(sample).flatten()[:4096]
    # Hand-made values are short too, but unlike rounded ones they lie on one coarse grid.
    if len(sample.unique()) < 8 or torch.equal(sample * 64, (sample * 64).round()):
        return 0.0
    narrow = (torch.bfloat16, torch.float16)
    return next((RTOL[d] for d in narrow if torch.equal(sample.to(d).float(), sample)), 0.0)


def root_mean_square(sizes: Iterable[tuple[float, int]]) -> float:
    """Of all the elements of tensors with these norms and element counts."""
    norms, counts = zip(*sizes, (0.0, 0), strict=True)
    return math.hypot(*norms) / math.sqrt(max(sum(counts), 1))


def drift_rtol(drift: float) -> float:
    return min(DRIFT_GAIN * drift, MAX_DRIFT_RTOL)


def _gradient_sizes(parameter: torch.Tensor) -> torch.Tensor | None:
    """The magnitude of each element's recent gradients, if anything still knows it."""
    travel = travel_of(parameter)
    optimizer: Any = travel and travel.optimizer()
    if parameter.grad is not None and (sizes := widened(gathered(parameter.grad)).abs()).any():
        return sizes
    state = optimizer.state.get(parameter, {}) if optimizer else {}
    if "exp_avg_sq" in state:
        return widened(gathered(state["exp_avg_sq"])).sqrt()
    return None


def remembered_noise(parameter: torch.Tensor, rtol: float) -> float:
    """The noise in each gradient element, by Adam's averages, once the gradients are zeroed."""
    travel = travel_of(parameter)
    optimizer: Any = travel and travel.optimizer()
    squares = [state.get("exp_avg_sq") for state in optimizer.state.values()] if optimizer else []
    plain = [square for square in squares if square is not None and not is_dtensor(square)]
    sizes = ((norm(widened(gathered(square)).sqrt()), square.numel()) for square in plain)
    return rtol * MODEL_FLOOR * root_mean_square(sizes)


def unexplained_by_adam(parameter: torch.Tensor, error: torch.Tensor, noise: float) -> torch.Tensor:
    """The difference, less what Adam makes of gradient elements that are only noise.

    Such an element moves by up to the learning rate in each step, either way. Only biases have
    them as a rule: that of attention's keys, or one just before a normalisation.
    """
    travel = travel_of(parameter)
    if travel is None or travel.family != "adam":
        return error
    sizes = _gradient_sizes(parameter)
    noisy = torch.tensor(parameter.dim() == 1) if sizes is None else sizes <= noise
    return (error.abs() - 2 * travel.total * noisy).clamp(min=0)


def along_and_across(error: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """The norms of the part of `error` that only scales `expected`, and of the rest."""
    size = norm(expected)
    if not size or not expected.isfinite().all():
        return norm(error), 0.0
    along = float((error * expected).sum()) / size
    return abs(along), norm(error - along / size * expected)


def unexplained_by_gates(
    along: float, across: float, size: float, rtol: float, drift: float = 0.0
) -> float:
    """A gradient's error, less what flipped ReLU gates explain. They turn it, and do not scale it.

    Gates flip in 16 bits, and where Muon has let the matrices `drift` apart.
    """
    rounding = GATE_NOISE * rtol if rtol >= RTOL[torch.float16] else 0.0
    turn = max(rounding, min(5 * math.sqrt(drift), GATE_NOISE * RTOL[torch.bfloat16]))
    return math.hypot(along, max(across - turn * size, 0.0))


def _muon_noise(parameter: torch.Tensor, rtol: float) -> float:
    """Muon rounds to bfloat16, and lifts that noise wherever the gradient has a weak direction."""
    weak = 1.0
    if parameter.grad is not None:
        gradient = widened(gathered(parameter.grad)).flatten(1).nan_to_num(0.0, 0.0, 0.0)
        weak = float((torch.linalg.svdvals(gradient) <= 0.01 * norm(gradient)).double().mean())
    noise = math.sqrt(rtol)
    return 0.05 + 0.3 * noise + math.sqrt(weak) * min(0.2 + 3 * noise, 1.0)


def update_noise(parameter: torch.Tensor, rtol: float, drift: float) -> float:
    """The norm of the difference that noise of `rtol` in the gradients makes in the updates."""
    travel = travel_of(parameter)
    if travel is None or travel.family == "sgd":
        return 0.0
    if travel.steps > 1:  # The first gradient was taken before anything could drift.
        rtol += drift_rtol(drift)
    if travel.family == "muon" and parameter.dim() >= 2:
        rows, columns = parameter.shape[0], parameter.numel() / max(parameter.shape[0], 1)
        update = 0.2 * math.sqrt(rows * columns) if travel.matches_adam else math.sqrt(rows)
        return travel.total * update * _muon_noise(parameter, rtol)
    # A share of about rtol of the elements changes sign. In a small tensor, one is a large share.
    return travel.total * math.sqrt(rtol) * (math.sqrt(parameter.numel()) + 10)
