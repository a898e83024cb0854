"""The swap adapter for torch's Adam and AdamW."""

import torch
from torch import Tensor
from torch.optim.adam import adam

from hyper_parallel.core.optimizer.config import ADAM_KEYS
from hyper_parallel.core.optimizer.shards import local
from hyper_parallel.core.optimizer.swap_optimizer_base import Adapter, Batch, Group, State

_OPTIONS = (
    *("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize"),
    *("foreach", "fused", "capturable"),
)


class AdamAdapter(Adapter):
    keys = ADAM_KEYS
    elementwise = True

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

    def update(self, batch: Batch) -> None:
        for group, work in batch:
            params, grads, states = map(list, zip(*work, strict=True))
            adam(
                params,
                grads,
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
                [state["step"] for state in states],
                has_complex=not group["fused"] and any(map(torch.is_complex, params)),
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                grad_scale=local(getattr(self.optimizer, "grad_scale", None)),
                found_inf=local(getattr(self.optimizer, "found_inf", None)),
                **{name: group[name] for name in _OPTIONS},
            )
