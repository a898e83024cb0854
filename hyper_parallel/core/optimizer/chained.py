"""Several optimizers that step as one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hyper_parallel.core.optimizer.delegating import (
    DelegatingOptimizer,
    StateDict,
    check_loaded_groups,
    evaluate,
    restored_on_error,
)


def _params(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


class _JoinedState(Mapping[Tensor, Any]):
    """The leaves' state as one live mapping."""

    def __init__(self, optimizers: tuple[Optimizer, ...]) -> None:
        self._optimizers = optimizers

    def __contains__(self, param: Any) -> bool:
        return any(param in leaf.state for leaf in self._optimizers)

    def __getitem__(self, param: Tensor) -> Any:
        for leaf in self._optimizers:
            if param in leaf.state:
                return leaf.state[param]
        for leaf in self._optimizers:
            if any(param is own for own in _params(leaf)):
                return leaf.state[param]
        raise KeyError("no optimizer of the chain has this parameter")

    def get(self, param: Tensor, default: Any = None) -> Any:
        return self[param] if param in self else default

    def __iter__(self) -> Iterator[Tensor]:
        return (param for leaf in self._optimizers for param in leaf.state)

    def __len__(self) -> int:
        return sum(len(leaf.state) for leaf in self._optimizers)


class ChainedOptimizer(DelegatingOptimizer):
    """Steps `optimizers` in order, typically Muon for the matrices and AdamW for the rest.

    To a scheduler or a checkpoint it is one optimizer with all the leaves' groups.
    """

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self.optimizers = tuple(optimizers)
        if not self.optimizers:
            raise ValueError("ChainedOptimizer needs at least one optimizer")
        owners: dict[Tensor, int] = {}
        for index, leaf in enumerate(self.optimizers):
            if not isinstance(leaf, Optimizer):
                raise TypeError(f"optimizers[{index}] is a {type(leaf).__name__}, not an Optimizer")
            for param in _params(leaf):
                if owners.setdefault(param, index) != index:
                    raise ValueError(
                        f"optimizers {owners[param]} and {index} would both update "
                        f"a parameter of shape {list(param.shape)}"
                    )
        # Schedulers set in every group what they find in the defaults.
        super().__init__(
            {
                name: value
                for name, value in self.optimizers[0].defaults.items()
                if all(name in leaf.defaults for leaf in self.optimizers)
            }
        )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for leaf in self.optimizers for group in leaf.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        if len(groups) != len(self.param_groups):
            raise ValueError(f"the chain has {len(self.param_groups)} groups, not {len(groups)}")
        remaining = iter(groups)
        for leaf in self.optimizers:
            leaf.param_groups = list(islice(remaining, len(leaf.param_groups)))

    @property
    def state(self) -> Mapping[Tensor, Any]:  # type: ignore[override]
        return _JoinedState(self.optimizers)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.optimizers,)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = evaluate(closure)
        for leaf in self.optimizers:
            leaf.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for leaf in self.optimizers:
            leaf.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ValueError(
            "a chain cannot tell which optimizer should take the group: "
            "call chain.optimizers[i].add_param_group"
        )

    def state_dict(self) -> StateDict:
        """torch's layout, with the parameters numbered through all the leaves."""

        def join_leaves(*_: object) -> StateDict:
            joined: StateDict = {"state": {}, "param_groups": []}
            first = 0
            for leaf in self.optimizers:
                saved = leaf.state_dict()
                for name, entry in saved["state"].items():
                    joined["state"][first + name if isinstance(name, int) else name] = entry
                for group in saved["param_groups"]:
                    numbers = [first + i for i in group["params"]]
                    joined["param_groups"].append({**group, "params": numbers})
                first += len(_params(leaf))
            return joined

        with self.register_state_dict_post_hook(join_leaves, prepend=True):
            return super().state_dict()

    def _load(self, state: dict[Any, Any], param_groups: list[dict[str, Any]]) -> None:
        remaining = iter(param_groups)
        with restored_on_error(_leaves(self)):
            for leaf in self.optimizers:
                numbers = {param: number for number, param in enumerate(_params(leaf))}
                groups = [
                    {**group, "params": [numbers[param] for param in group["params"]]}
                    for group in islice(remaining, len(leaf.param_groups))
                ]
                entries: dict[Any, Any] = {numbers[p]: state[p] for p in numbers if p in state}
                if leaf is self.optimizers[0]:  # It keeps what a trainer added under other names.
                    entries |= {name: v for name, v in state.items() if isinstance(name, str)}
                leaf.load_state_dict({"state": entries, "param_groups": groups})
                check_loaded_groups(leaf)


def _leaves(optimizer: Optimizer) -> list[Optimizer]:
    if isinstance(optimizer, ChainedOptimizer):
        return [leaf for member in optimizer.optimizers for leaf in _leaves(member)]
    return [optimizer]
