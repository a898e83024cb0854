"""Muon for plain and sharded parameters."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.optimizer.delegating import evaluate
from hyper_parallel.core.optimizer.spread import Job, cut_order, map_whole_matrices
from hyper_parallel.core.shards import is_distributed, local, placed_like

Group = dict[str, Any]


class Muon(torch.optim.Muon):
    """The arguments and update of `torch.optim.Muon`.

    Momentum stays sharded as its parameter is. Each matrix is orthogonalised whole, by one rank
    of its mesh, and the step is scaled by its global shape.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = evaluate(closure)
        due = []
        for group in self.param_groups:
            check_group(group)
            due += [(param, group) for param in group["params"] if param.grad is not None]
        if any(param.grad.is_sparse for param, _ in due):
            raise RuntimeError("Muon does not support sparse gradients")

        batches = defaultdict(list)
        for param, group in due:
            if is_distributed(param):
                batches[param.device_mesh, cut_order(param)].append((param, group))
            else:
                _descend(param, group, _orthogonalise(group, self._advance_momentum(param, group)))
        for (mesh, axes), batch in batches.items():
            jobs = [
                Job(p, partial(self._advance_momentum, p, group), partial(_orthogonalise, group))
                for p, group in batch
            ]
            directions = map_whole_matrices(jobs, mesh, axes)
            for (param, group), direction in zip(batch, directions, strict=True):
                _descend(param, group, direction)
        return loss

    def _advance_momentum(self, param: Any, group: Group) -> Tensor:
        """Return this rank's shard of the matrix to orthogonalise, as a new bfloat16 tensor."""
        state = self.state[param]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(param)
        grad, momentum = local(placed_like(param, param.grad)), local(state["momentum_buffer"])
        momentum.lerp_(grad, 1 - group["momentum"])
        if group["nesterov"]:
            return grad.lerp(momentum, group["momentum"]).bfloat16()
        return momentum.to(torch.bfloat16, copy=True)


def check_group(group: Group) -> None:
    """Raise, on every rank and before anything changes, what the update would raise half way."""
    if group["ns_steps"] >= 100:
        raise ValueError(f"ns_steps must be less than 100, not {group['ns_steps']}")
    if len(group["ns_coefficients"]) != 3:
        raise ValueError(f"ns_coefficients must be 3 values, not {group['ns_coefficients']}")
    for param in group["params"]:
        if param.ndim != 2:
            raise ValueError(f"Muon only supports 2D parameters, not shape {list(param.shape)}")
        if param.dtype.is_complex:
            raise RuntimeError("Muon does not support complex parameters")


def _orthogonalise(group: Group, x: Tensor) -> Tensor:
    """Newton-Schulz: X <- aX + (bG + cG²)X with G = XXᵀ, on the side where G is smaller."""
    a, b, c = group["ns_coefficients"]
    tall = x.shape[0] > x.shape[1]
    x = x.T if tall else x
    x = x.div_(x.norm().clamp(min=group["eps"]))
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        gram = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.addmm(x, gram, x, beta=a)
    return x.T if tall else x


def _descend(param: Tensor, group: Group, direction: Tensor) -> None:
    rows, columns = param.shape
    lr: Any = group["lr"].squeeze() if isinstance(group["lr"], Tensor) else group["lr"]
    if group["adjust_lr_fn"] in (None, "original"):
        scale = math.sqrt(max(1, rows / columns))
    elif group["adjust_lr_fn"] == "match_rms_adamw":
        scale = 0.2 * math.sqrt(max(rows, columns))
    else:
        scale = 1.0
    local(param).mul_(1 - lr * group["weight_decay"]).add_(direction, alpha=-(lr * scale))
