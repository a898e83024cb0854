"""What the optimizers that are made of other optimizers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

StateDict = dict[str, Any]


class DelegatingOptimizer(Optimizer, ABC):
    """An `Optimizer` whose groups and state belong to others. torch still runs its hooks."""

    def __init__(self, defaults: dict[str, Any]) -> None:
        # This sets up the hooks. `Optimizer.__init__` would also make groups and state.
        Optimizer.__setstate__(self, {"defaults": {}})
        self.defaults = defaults

    @abstractmethod
    def _load(self, state: dict[Any, Any], param_groups: list[dict[str, Any]]) -> None:
        """Take over state, keyed by parameter and not yet copied, cast or moved."""

    def load_state_dict(self, state_dict: StateDict) -> None:
        # torch would move the whole state to the device, so it is shown the groups alone.
        def withhold_state(_: Optimizer, saved: StateDict) -> StateDict:
            self._saved = saved
            return {"state": {}, "param_groups": saved["param_groups"]}

        try:
            with self.register_load_state_dict_pre_hook(withhold_state):
                super().load_state_dict(state_dict)
        finally:
            self._saved = {}

    def __setstate__(self, loaded: StateDict) -> None:
        """The point at which `load_state_dict` commits. Pickling goes through `__reduce__`."""
        groups = loaded["param_groups"]
        params = {
            name: param
            for saved, group in zip(self._saved["param_groups"], groups, strict=True)
            for name, param in zip(saved["params"], group["params"], strict=True)
        }
        state = {params.get(name, name): entry for name, entry in self._saved["state"].items()}
        self._load(state, groups)


@contextmanager
def restored_on_error(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Undo loads that fail. A load replaces `state` and `param_groups`; it never edits them."""
    before = [(optimizer, optimizer.state, optimizer.param_groups) for optimizer in optimizers]
    try:
        yield
    except BaseException:
        for optimizer, state, groups in before:
            optimizer.state, optimizer.param_groups = state, groups
        raise


def check_loaded_groups(optimizer: Optimizer) -> None:
    """Refuse the groups of another kind of optimizer, which torch loads without a word."""
    for group in optimizer.param_groups:
        # Any load adds "differentiable" to the defaults.
        if missing := optimizer.defaults.keys() - group.keys() - {"differentiable"}:
            raise ValueError(
                f"the loaded parameter groups lack {sorted(missing)}: "
                f"they were not saved by {type(optimizer).__name__}"
            )


def evaluate(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()
