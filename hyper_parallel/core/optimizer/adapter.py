"""What the swap engine asks of an optimizer family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from hyper_parallel.core.shards import local

Group = dict[str, Any]
State = dict[str, Any]
Active = dict[int, tuple[int, Tensor, Tensor]]  # By `id(param)`: group index, parameter, gradient.


class Work(NamedTuple):
    """Parameters of one group, with their gradients and, by key, their state's local tensors."""

    group: Group
    params: list[Tensor]
    grads: list[Tensor]
    state: dict[str, list[Tensor]]


class Kernel(NamedTuple):
    """How an elementwise update goes about the tensors of one call."""

    temporaries: int  # The most that are alive at once, each as large as those tensors together.
    batched: bool  # Operation by operation, or else tensor by tensor.
    can_postpone: bool = False  # Only its last operation takes a temporary, and that can wait.


class Adapter(ABC):
    """What is particular to one optimizer family."""

    keys: ClassVar[tuple[str, ...]]  # The state that has its parameter's shape.

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def numel(self, param: Tensor) -> int:
        """The size by which `param`'s state is placed."""
        return local(param).numel()

    def can_cut(self, group: Group, shard: Tensor) -> bool:
        """Whether updating `shard` range by range gives the same bits."""
        return False

    def by_key(self, states: Sequence[State]) -> dict[str, list[Tensor]]:
        """What the update reads of the parameters' `states`."""
        keys = [key for key in ("step", *self.keys) if all(key in state for state in states)]
        return {key: [state[key] for state in states] for key in keys}

    @abstractmethod
    def check(self, group: Group) -> None:
        """Refuse a group that cannot be updated, before anything changes."""

    @abstractmethod
    def new_state(self, param: Tensor, group: Group) -> State:
        """The state before a first update, with `None` for each tensor of zeros in `keys`."""

    @abstractmethod
    def update(self, batch: list[Work]) -> None:
        """Run the optimizer's own update."""


class ElementwiseAdapter(Adapter):
    """An update that takes local shards, or any range of them, and counts in `state["step"]`."""

    @abstractmethod
    def update_alike(self, kernel: Kernel, work: Work) -> None:
        """`update` for tensors of one device and dtype, without sorting them or choosing again."""

    @abstractmethod
    def kernel(self, group: Group, shard: Tensor) -> Kernel:
        """How `shard` will be updated."""

    @abstractmethod
    def thrifty(self, kernel: Kernel, state: State) -> State:
        """`state` in the form that keeps the update to `kernel.temporaries`, and not one more."""

    @abstractmethod
    def postponing(self, state: State) -> tuple[State, Callable[[Tensor, State], None]]:
        """`state` in the form that makes the update skip its last operation and take a number as
        its counter, and the function that then does that operation on a range."""
