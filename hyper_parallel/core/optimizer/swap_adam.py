"""The swap adapter for torch's Adam and AdamW."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hyper_parallel.core import _torch
from hyper_parallel.core.optimizer.adapter import ElementwiseAdapter, Group, Kernel, State, Work
from hyper_parallel.core.optimizer.config import ADAM_KEYS
from hyper_parallel.core.optimizer.partition import SERIAL_ELEMENTS
from hyper_parallel.core.shards import local

Columns = tuple[list[Tensor], list[Tensor], list[Tensor], list[Tensor]]


class _Scratch(Tensor):
    """A temporary that may be divided in place."""

    __torch_function__ = _torch.call_without_torch_function
    __truediv__ = Tensor.div_  # type: ignore[assignment]


class _SecondMoment(Tensor):
    """Makes the update's `sqrt() / correction` take one temporary, and not two."""

    __torch_function__ = _torch.call_without_torch_function

    def sqrt(self) -> Tensor:
        root = torch.sqrt(self)
        root.__class__ = _Scratch
        return root


class _Denominator:
    """Stands in for `(sqrt() / correction).add_(eps)`, and notes the operation that uses it."""

    def __truediv__(self, correction: Any) -> "_Denominator":
        self._correction = correction
        return self

    def add_(self, eps: Any) -> "_Denominator":
        self._eps = eps
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any, kwargs: Any) -> None:
        args[2].operation = func, kwargs

    def finish(self, param: Tensor, state: State) -> None:
        func, kwargs = self.operation  # type: ignore[attr-defined]
        root = state[_divisor_key(state)].sqrt()
        func(param, state["exp_avg"], root.div_(self._correction).add_(self._eps), **kwargs)


def _divisor_key(state: State) -> str:
    return "max_exp_avg_sq" if "max_exp_avg_sq" in state else "exp_avg_sq"


def _uses_foreach(group: Group, shard: Tensor) -> bool:
    if group["foreach"] is not None or group["fused"] is not None:
        return bool(group["foreach"])
    takes_lr = group["capturable"] or not isinstance(group["lr"], Tensor)
    return takes_lr and _torch.defaults_to_foreach(shard.device)


def _decays_gradient(group: Group) -> bool:
    return bool(group["weight_decay"] != 0 and not group["decoupled_weight_decay"])


class AdamAdapter(ElementwiseAdapter):
    keys = ADAM_KEYS

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._one = torch.ones((), device="cpu")  # A number would be wrapped anew for each counter.

    def can_cut(self, group: Group, shard: Tensor) -> bool:
        # In 16 bits, a CPU rounds that sum differently at the end of each thread's share.
        threaded = shard.is_cpu and torch.get_num_threads() > 1 and shard.numel() > SERIAL_ELEMENTS
        narrow = shard.itemsize == 2 and not group["fused"]
        return not (threaded and narrow and _decays_gradient(group))

    def kernel(self, group: Group, shard: Tensor) -> Kernel:
        if group["fused"]:
            return Kernel(temporaries=0, batched=True)
        foreach = _uses_foreach(group, shard)
        # The denominator, and a gradient that was altered.
        temporaries = 1 + (shard.is_complex() and not foreach)
        temporaries += bool(group["maximize"]) + _decays_gradient(group)
        can_postpone = temporaries == 1 and not (foreach or group["capturable"])
        return Kernel(temporaries, foreach, can_postpone)

    def thrifty(self, kernel: Kernel, state: State) -> State:
        key = _divisor_key(state)
        return state if kernel.batched else state | {key: state[key].as_subclass(_SecondMoment)}

    def postponing(self, state: State) -> tuple[State, Callable[[Tensor, State], None]]:
        key, denominator = _divisor_key(state), _Denominator()
        moment: Any = state[key].detach()
        moment.sqrt = lambda: denominator
        return state | {key: moment}, denominator.finish

    def check(self, group: Group) -> None:
        if group["differentiable"]:
            raise ValueError("differentiable=True cannot be swapped: transfers record no gradient")

    def new_state(self, param: Tensor, group: Group) -> State:
        # torch keeps the counter on the host unless a kernel has to read it.
        on_device = group["fused"] or group["capturable"]
        wide = torch.get_default_dtype() == torch.float64 and not group["fused"]
        step = torch.zeros(
            (),
            dtype=torch.float64 if wide else torch.float32,
            device=param.device if on_device else "cpu",
        )
        return {"step": step, **dict.fromkeys(self.keys if group["amsgrad"] else self.keys[:2])}

    def update(self, batch: list[Work]) -> None:
        for work in batch:
            self._call_torch(work, all(_uses_foreach(work.group, each) for each in work.params))

    def update_alike(self, kernel: Kernel, work: Work) -> None:
        group, params, grads, state = work
        lr, (beta1, beta2) = group["lr"], group["betas"]
        is_plain = type(lr) is type(beta1) is type(beta2) is float and params[0].is_cpu
        if kernel.temporaries or not is_plain or "found_inf" in vars(self.optimizer):
            self._call_torch(work, kernel.batched)
            return
        # On small tensors, the way to the fused kernel takes several times as long as the kernel.
        _torch.foreach_add_(state["step"], self._one, alpha=1.0)
        decoupled = group["decoupled_weight_decay"]
        (_torch.fused_adamw_kernel if decoupled else _torch.fused_adam_kernel)(
            params,
            grads,
            *_state_arguments(group, state),
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )

    def _call_torch(self, work: Work, foreach: bool) -> None:
        group, params, grads, state = work
        unfused = _torch.foreach_adam if foreach else _torch.single_tensor_adam
        scaling = vars(self.optimizer)  # A `GradScaler` leaves its tensors here during a step.
        (_torch.fused_adam if group["fused"] else unfused)(
            params,
            grads,
            *_state_arguments(group, state),
            grad_scale=local(scaling["grad_scale"]) if "grad_scale" in scaling else None,
            found_inf=local(scaling["found_inf"]) if "found_inf" in scaling else None,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
            has_complex=foreach and not group["fused"] and any(map(torch.is_complex, params)),
            capturable=group["capturable"],
            differentiable=False,
            decoupled_weight_decay=group["decoupled_weight_decay"],
        )


def _state_arguments(group: Group, state: dict[str, list[Tensor]]) -> Columns:
    maxima = state["max_exp_avg_sq"].copy() if group["amsgrad"] else []  # torch assigns to it.
    return state["exp_avg"], state["exp_avg_sq"], maxima, state["step"]
