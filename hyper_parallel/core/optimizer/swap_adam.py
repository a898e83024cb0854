"""The swap adapter for torch's Adam and AdamW."""

import torch
from torch import Tensor
from torch.optim.adam import adam

from hyper_parallel.core._torch import call_without_torch_function, defaults_to_foreach
from hyper_parallel.core.optimizer.adapter import ElementwiseAdapter, Group, Kernel, State, Work
from hyper_parallel.core.optimizer.config import ADAM_KEYS
from hyper_parallel.core.optimizer.partition import SERIAL_ELEMENTS
from hyper_parallel.core.optimizer.shards import local


class _Scratch(Tensor):
    """A temporary that may be divided in place."""

    __torch_function__ = call_without_torch_function
    __truediv__ = Tensor.div_  # type: ignore[assignment]


class _SecondMoment(Tensor):
    """Makes the update's `sqrt() / correction` take one temporary, and not two."""

    __torch_function__ = call_without_torch_function

    def sqrt(self) -> Tensor:
        root = torch.sqrt(self)
        root.__class__ = _Scratch
        return root


def _uses_foreach(group: Group, shard: Tensor) -> bool:
    if group["foreach"] is not None or group["fused"] is not None:
        return bool(group["foreach"])
    takes_lr = group["capturable"] or not isinstance(group["lr"], Tensor)
    return takes_lr and defaults_to_foreach(shard.device)


def _decays_gradient(group: Group) -> bool:
    return bool(group["weight_decay"] != 0 and not group["decoupled_weight_decay"])


class AdamAdapter(ElementwiseAdapter):
    keys = ADAM_KEYS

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
        return Kernel(temporaries + bool(group["maximize"]) + _decays_gradient(group), foreach)

    def thrifty(self, kernel: Kernel, state: State) -> State:
        key = "max_exp_avg_sq" if "max_exp_avg_sq" in state else "exp_avg_sq"
        return state if kernel.batched else state | {key: state[key].as_subclass(_SecondMoment)}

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
        scaling = vars(self.optimizer)  # A `GradScaler` leaves its tensors here during a step.
        for group, params, grads, states in batch:
            adam(
                params,
                grads,
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
                [state["step"] for state in states],
                foreach=_uses_foreach(group, params[0]) and group["foreach"],
                capturable=group["capturable"],
                fused=group["fused"],
                grad_scale=local(scaling["grad_scale"]) if "grad_scale" in scaling else None,
                found_inf=local(scaling["found_inf"]) if "found_inf" in scaling else None,
                has_complex=not group["fused"] and any(map(torch.is_complex, params)),
                decoupled_weight_decay=group["decoupled_weight_decay"],
                amsgrad=group["amsgrad"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                maximize=group["maximize"],
            )
