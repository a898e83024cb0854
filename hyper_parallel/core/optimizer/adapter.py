"""What the swap engine asks of an optimizer family."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from hyper_parallel.core.optimizer.shards import local

Group = dict[str, Any]
State = dict[str, Any]
Active = dict[int, tuple[int, Tensor, Tensor]]  # By `id(param)`: group index, parameter, gradient.


class Work(NamedTuple):
    """Parameters of one group, with their gradients and their state's local tensors."""

    group: Group
    params: list[Tensor]
    grads: list[Tensor]
    states: list[State]


class Kernel(NamedTuple):
    """How an elementwise update goes about the tensors of one call."""

    temporaries: int  # The most that are alive at once, each as large as those tensors together.
    batched: bool  # Operation by operation, or else tensor by tensor.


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
    def kernel(self, group: Group, shard: Tensor) -> Kernel:
        """How `shard` will be updated."""

    @abstractmethod
    def thrifty(self, kernel: Kernel, state: State) -> State:
        """`state` in the form that keeps the update to `kernel.temporaries`, and not one more."""
