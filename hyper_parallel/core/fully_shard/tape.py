"""The order of communication in backward.

Note [Backward replays forward]
A forward writes on a tape where it entered and left each unit. Backward walks that tape in
reverse: where forward left a unit it gathers, and where forward entered one it reshards and
reduces. Autograd's hooks only say how far to walk. This is sound because autograd runs the newest
node first, so when a node runs, all that was recorded after it is done. A rank whose loss skips a
unit still walks over it, so every rank makes the same calls in the same order.

Note [Frozen units]
Backward gathers a frozen unit only if a gradient passes through it. That may be so on some ranks
alone, if they alone used an earlier parameter. So, after a trainable unit, each rank says in the
frozen unit's forward all-gather whether its inputs require a gradient, and backward gathers it if
any rank's did. Where that all-gather was already under way, all ranks assume so.
"""

import itertools
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from hyper_parallel.core import _torch
from hyper_parallel.core.fully_shard.nested import find_tensors, map_tensors
from hyper_parallel.core.fully_shard.unit import State, Unit

if TYPE_CHECKING:
    from hyper_parallel.core.fully_shard.hsdp_scheduler import HSDPScheduler

_serials = itertools.count()


class _Mark(NamedTuple):
    unit: Unit
    is_exit: bool
    was_in_use: bool = False  # On entry: an earlier call left the unit gathered for this one.


class _Boundary(torch.autograd.Function):
    """The identity, as a node that is newer than all of a forward and can be held weakly."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()  # Not a view, which the caller could not change in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class Tape:
    """One outermost forward. Only the hooks in its graph keep it alive."""

    def __init__(self, scheduler: "HSDPScheduler") -> None:
        self._scheduler = scheduler
        self._serial = next(_serials)
        self._is_recomputation = _torch.current_backward_id() >= 0
        self._marks: list[_Mark] = []
        self._first_entry: dict[Unit, int] = {}
        self._boundaries: list[weakref.ref[Any]] = []
        self._newest_hooked = -1
        self._newest_trainable = -1  # The position of its entry.
        self._undecided: dict[int, Tensor] = {}  # By position. See Note [Frozen units].
        # Of the backward that is walking the tape:
        self._backward_id = -1
        self._position = 0
        self._is_complete = True  # False in `autograd.grad`, which may ask for no parameter.
        self._reduced_later: set[Unit] = set()

    @property
    def has_trainable_unit(self) -> bool:
        return self._newest_trainable >= 0

    def record_entry(self, unit: Unit, inputs: Any, was_in_use: bool) -> None:
        position = len(self._marks)
        self._marks.append(_Mark(unit, False, was_in_use))
        self._first_entry.setdefault(unit, position)
        if unit.is_trainable():
            self._newest_trainable = position
        for tensor in inputs:
            node = tensor.grad_fn if isinstance(tensor, Tensor) else None
            if node is not None and _torch.node_number(node) != self._newest_hooked:
                node.register_prehook(partial(self._on_input_gradient, position))

    def record_exit(
        self,
        unit: Unit,
        output: Any,
        first_node: int,
        needs_backward: Tensor | bool,
        is_outermost: bool,
    ) -> tuple[Any, bool]:
        """`output`, made by the nodes from `first_node` on, hooked; and if backward may come."""
        nodes = _nodes_since(first_node, output)
        # Nodes newer than the output, such as an auxiliary loss's, would run before its hook.
        if is_outermost or max(nodes, default=-1) != _torch.next_node_number() - 1:
            output = map_tensors(self._add_boundary, output)
            nodes = _nodes_since(first_node, output)
        if nodes or self._newest_trainable >= self._first_entry[unit]:
            needs_backward = True
        if isinstance(needs_backward, Tensor):
            self._undecided[len(self._marks)] = needs_backward
        if needs_backward is not False:
            hook = partial(self._on_output_gradient, len(self._marks))
            self._marks.append(_Mark(unit, True))
            self._newest_hooked = max(nodes, default=-1)
            for node in nodes.values():
                node.register_prehook(hook)
        return output, bool(nodes) if is_outermost else needs_backward is not False

    def _add_boundary(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            tensor = _Boundary.apply(tensor)
            self._boundaries.append(weakref.ref(tensor.grad_fn))
        return tensor

    def _on_output_gradient(self, position: int, _grads: Any) -> None:
        if self._backward_id != _torch.current_backward_id():
            self._start()
        self._walk_to(position)
        unit = self._marks[position].unit
        if unit.state is not State.UNSHARDED:  # A branch through another device can come late.
            self._begin_unit(position)

    def _on_input_gradient(self, position: int, _grads: Any) -> None:
        if self._backward_id == _torch.current_backward_id():
            self._walk_to(position)

    def _start(self) -> None:
        self._backward_id = _torch.current_backward_id()
        self._position = len(self._marks)
        self._is_complete = _torch.backward_reaches_all_leaves()
        for position, any_voted in self._undecided.items():
            if not any_voted:
                self._marks[position] = _Mark(self._marks[position].unit, False, was_in_use=True)
        self._undecided.clear()
        scheduler = self._scheduler
        # Autograd sums a parameter's gradient over all forwards before it stores it.
        self._reduced_later = {
            unit
            for tape in scheduler.tapes
            if tape._serial < self._serial and tape._will_be_walked()
            for unit in tape._first_entry
        }
        if not self._is_recomputation:
            newer = scheduler.walking
            if newer is not None and newer._backward_id == self._backward_id:
                newer._walk_to(0)
            scheduler.walking = self
        _torch.call_after_backward(self._finish)

    def _will_be_walked(self) -> bool:
        nodes = (reference() for reference in self._boundaries)
        return any(node is not None and _torch.will_run_in_backward(node) for node in nodes)

    def _finish(self) -> None:
        if self._is_complete:
            self._walk_to(0)
        # Reentrant checkpointing runs a backward inside the user's, which is the one to finish.
        if self._scheduler.walking is (None if self._is_recomputation else self):
            self._scheduler.finish_backward()

    def _walk_to(self, position: int) -> None:
        while self._position > position:
            self._position -= 1
            if self._marks[self._position].is_exit:
                self._begin_unit(self._position)
            else:
                self._end_unit(self._position)

    def _begin_unit(self, position: int) -> None:
        unit = self._marks[position].unit
        unit.owes_reduction |= self._is_complete
        unit.unshard()
        for upcoming in unit.backward_prefetch or self._upcoming(position):
            upcoming.prefetch()

    def _end_unit(self, position: int) -> None:
        unit, _, was_in_use = self._marks[position]
        if position == self._first_entry[unit] and unit not in self._reduced_later:
            unit.finish_backward()
        elif unit.reshards_between_passes and not was_in_use and [unit] != self._upcoming(position):
            unit.reshard_in_backward()

    def _upcoming(self, position: int) -> list[Unit]:
        """The unit, if any, whose backward begins next."""
        for earlier in range(position - 1, -1, -1):
            if self._marks[earlier].is_exit:
                return [self._marks[earlier].unit]
        return []


def _nodes_since(first_node: int, output: Any) -> dict[int, Any]:
    """By number, the nodes at which gradients enter the forward that made `output`."""
    nodes = {}
    for tensor in find_tensors(output):
        # Changing a view in place takes its own node out of the graph, but not its base's.
        for source in (tensor, _torch.view_base(tensor)):
            node = None if source is None else source.grad_fn
            if node is not None and (number := _torch.node_number(node)) >= first_node:
                nodes[number] = node
    return nodes
