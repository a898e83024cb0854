"""The wrapper that keeps an optimizer's state in pinned host memory."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from hyper_parallel.core._torch import mark_stepped, share_optimizer_hooks, step_without_hooks
from hyper_parallel.core.optimizer.adapter import Adapter
from hyper_parallel.core.optimizer.config import SwapOptimizerConfig, validate_state_keys  # noqa: F401
from hyper_parallel.core.optimizer.delegating import (
    DelegatingOptimizer,
    StateDict,
    check_loaded_groups,
    evaluate,
    restored_on_error,
)
from hyper_parallel.core.optimizer.host_state import cloned, snapshot
from hyper_parallel.core.optimizer.muon import Muon
from hyper_parallel.core.optimizer.swap_adam import AdamAdapter
from hyper_parallel.core.optimizer.swap_muon import MuonAdapter
from hyper_parallel.core.optimizer.swap_optimizer_base import SwapEngine


def _forwarded(name: str) -> Any:
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
        lambda self: delattr(self.optimizer, name),
    )


class SwapOptimizer(DelegatingOptimizer):
    """Adam, AdamW or Muon, with state that visits the device one partition at a time.

    Results are those of `optimizer` itself, bit for bit. The two share their groups, state and
    hooks, and state that `optimizer` already has moves to the host at once.
    """

    param_groups = _forwarded("param_groups")
    state = _forwarded("state")
    # A `GradScaler` leaves the unscaling to a fused optimizer through these three.
    grad_scale = _forwarded("grad_scale")
    found_inf = _forwarded("found_inf")
    _step_supports_amp_scaling = _forwarded("_step_supports_amp_scaling")

    def __init__(self, optimizer: Optimizer, config: SwapOptimizerConfig | None = None) -> None:
        if not isinstance(config, SwapOptimizerConfig | None):
            raise ValueError(f"config must be a SwapOptimizerConfig, not {type(config).__name__}")
        self.optimizer, self.config = optimizer, config or SwapOptimizerConfig()
        self._adapter = _adapter_for(optimizer)
        self._engine = SwapEngine(self._adapter, self.config)
        super().__init__(optimizer.defaults)
        share_optimizer_hooks(self, optimizer)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.optimizer, self.config)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizer!r}, {self.config!r})"

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = evaluate(closure)
        self._engine.step()
        mark_stepped(self.optimizer)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> StateDict:
        """torch's layout, as a copy that later steps leave alone. Its moments are on the host."""

        def copy_state(_: Optimizer, live: StateDict) -> StateDict:
            groups = [snapshot(group) for group in live["param_groups"]]
            return {"state": snapshot(live["state"]), "param_groups": groups}

        with self.register_state_dict_post_hook(copy_state, prepend=True):
            return super().state_dict()

    @torch.no_grad()
    def _load(self, state: dict[Any, Any], param_groups: list[dict[str, Any]]) -> None:
        with restored_on_error([self.optimizer]):
            # This fills in the options that older versions of torch did not save.
            self.optimizer.__setstate__({"state": defaultdict(dict), "param_groups": param_groups})
            check_loaded_groups(self.optimizer)
            loaded = {}
            for index, group in enumerate(param_groups):
                self._adapter.check(group)
                for position, param in enumerate(group["params"]):
                    if entry := state.get(param):
                        where = f"parameter {position} of group {index}"
                        loaded[param] = self._checked(param, group, entry, where)
            self.state.update(self._engine.adopt(loaded))
            self.state.update({k: cloned(v) for k, v in state.items() if not isinstance(k, Tensor)})

    def _checked(
        self, param: Tensor, group: dict[str, Any], saved: Mapping[str, Any], where: str
    ) -> dict[str, Any]:
        """`saved` as this optimizer keeps it, sharing only the tensors that swapping will copy."""
        fresh = self._adapter.new_state(param, group)
        if missing := fresh.keys() - saved.keys():
            raise ValueError(f"the loaded state of {where} lacks {sorted(missing)}")
        swapped = self._engine.swapped_keys(param, saved)
        entry = {}
        for key, value in saved.items():
            if key in self._adapter.keys and _describe(value) != _describe(param):
                raise ValueError(
                    f"the loaded {key} of {where} is {_describe(value)}, "
                    f"but the parameter is {_describe(param)}"
                )
            if key == "step" and key in fresh:
                entry[key] = fresh[key].fill_(float(value))
            else:
                entry[key] = value if key in swapped else cloned(value)
        return entry


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    text = f"a tensor of shape {list(value.shape)}"
    mesh = getattr(value, "device_mesh", None)
    return f"{text} on a mesh of shape {list(mesh.shape)}" if mesh is not None else text


def _adapter_for(optimizer: Optimizer) -> Adapter:
    name = type(optimizer).__name__
    if is_swap_optimizer(optimizer):
        raise ValueError("this optimizer is already swapped")
    if not isinstance(optimizer, Adam | torch.optim.Muon):
        raise ValueError(
            f"cannot swap the state of {name}: only Adam, AdamW and Muon are supported "
            "(in a ChainedOptimizer, wrap each leaf on its own)"
        )
    known_steps = [step_without_hooks(known) for known in (Adam, Muon, torch.optim.Muon)]
    if step_without_hooks(type(optimizer)) not in known_steps:
        raise ValueError(
            f"cannot swap the state of {name}: it overrides step(), "
            "which may not be right on one partition at a time"
        )
    return MuonAdapter(optimizer) if is_muon_optimizer(optimizer) else AdamAdapter(optimizer)


def swap_optimizer(
    optimizer: Optimizer, config: SwapOptimizerConfig | None = None
) -> SwapOptimizer:
    """Wrap `optimizer` so that its state lives in pinned host memory."""
    return SwapOptimizer(optimizer, config)


def is_swap_optimizer(optimizer: object) -> bool:
    return isinstance(optimizer, SwapOptimizer)


def is_muon_optimizer(optimizer: object) -> bool:
    """Whether this is a Muon, ours or torch's, swapped or not. A chain is not."""
    leaf = optimizer.optimizer if isinstance(optimizer, SwapOptimizer) else optimizer
    return isinstance(leaf, torch.optim.Muon)
