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

Note [No sharded root]
Each layer is then a root with its own scheduler. They share one tape for as long as the outermost
module's call lasts, so a backward that reaches any of them walks over all.

Note [Reentrant checkpoints]
Such a checkpoint runs its units without gradients, and again, on a tape of their own, when backward
reaches its node. The outer tape keeps a list of those calls. A rank that walks past the list, and
has not run the node, makes the same calls with no computation in them.
"""

import itertools
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from hyper_parallel.core import _torch
from hyper_parallel.core.fully_shard.nested import find_tensors, map_tensors
from hyper_parallel.core.fully_shard.unit import State, Unit

if TYPE_CHECKING:
    from hyper_parallel.core.fully_shard.hsdp_scheduler import HSDPScheduler

_serials = itertools.count()


class Checkpoint:
    """See Note [Reentrant checkpoints]."""

    def __init__(self, outer: "Tape") -> None:
        self.outer = weakref.ref(outer)  # The node's hook keeps it alive.
        self.calls: list[tuple[HSDPScheduler, Unit, nn.Module | None]] = []  # None on leaving.
        self.tape: Tape | None = None  # Of the recomputation.

    @staticmethod
    def of(node: Any) -> "Checkpoint | None":
        return getattr(node, "_hsdp_checkpoint", None)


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

    def __init__(self) -> None:
        # For each, whether it has units outside checkpoints. See Note [No sharded root].
        self._schedulers: dict[HSDPScheduler, bool] = {}
        self._serial = next(_serials)
        self._is_recomputation = _torch.current_backward_id() >= 0
        self._marks: list[_Mark | Checkpoint] = []
        self._root_entries: set[int] = set()
        self._newest_root = 0
        self._first_entry: dict[Unit, int] = {}
        self._boundaries: list[weakref.ref[Any]] = []
        self._newest_hooked = -1
        self._newest_trainable = -1  # The position of its entry.
        self._undecided: dict[int, tuple[Unit, Tensor]] = {}  # See Note [Frozen units].
        # Of the backward that is walking the tape:
        self._backward_id = -1
        self._position = 0
        self._is_complete = True  # False in `autograd.grad`, which may ask for no parameter.
        self._reduced_later: set[Unit] = set()

    @property
    def has_trainable_unit(self) -> bool:
        return self._newest_trainable >= 0

    @property
    def root_has_trainable_unit(self) -> bool:
        return self._newest_trainable >= self._newest_root

    @property
    def was_walked(self) -> bool:
        return self._backward_id >= 0

    def join(self, scheduler: "HSDPScheduler", in_checkpoint: bool = False) -> None:
        self._schedulers[scheduler] = self._schedulers.get(scheduler) or not in_checkpoint
        scheduler.tapes.add(self)
        if not in_checkpoint:
            self._newest_root = len(self._marks)
            self._root_entries.add(self._newest_root)

    def record_checkpoint(self, node: Any) -> Checkpoint:
        checkpoint = node._hsdp_checkpoint = Checkpoint(self)
        self._marks.append(checkpoint)
        self._boundaries.append(weakref.ref(node))
        node.register_prehook(partial(self._on_recomputation, checkpoint, len(self._marks)))
        return checkpoint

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
            self._undecided[len(self._marks)] = unit, needs_backward
        if needs_backward is not False:
            hook = partial(self._on_output_gradient, unit, len(self._marks))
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

    def _reach(self, position: int) -> None:
        if self._backward_id != _torch.current_backward_id():
            self._start()
        self._walk_to(position)

    def _on_recomputation(self, checkpoint: Checkpoint, position: int, _grads: Any) -> None:
        self._reach(position)
        checkpoint.tape = Tape()

    def _on_output_gradient(self, unit: Unit, position: int, _grads: Any) -> None:
        self._reach(position)
        if unit.state is not State.UNSHARDED:  # A branch through another device can come late.
            self._begin_unit(unit, position)

    def _on_input_gradient(self, position: int, _grads: Any) -> None:
        if self._backward_id == _torch.current_backward_id():
            self._walk_to(position)

    def _start(self) -> None:
        self._backward_id = _torch.current_backward_id()
        self._position = len(self._marks)
        self._is_complete = _torch.backward_reaches_all_leaves()
        for position, (unit, any_voted) in self._undecided.items():
            if not any_voted:
                self._marks[position] = _Mark(unit, False, was_in_use=True)
        self._undecided.clear()
        # Autograd sums a parameter's gradient over all forwards before it stores it.
        self._reduced_later = {
            unit
            for tape in {tape for scheduler in self._schedulers for tape in scheduler.tapes}
            if tape._serial < self._serial and tape._will_be_walked()
            for unit in tape._first_entry
        }
        for scheduler in () if self._is_recomputation else self._schedulers:
            newer = scheduler.walking
            if newer and newer is not self and newer._backward_id == self._backward_id:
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
        for scheduler in reversed(self._schedulers):
            if scheduler.walking is (None if self._is_recomputation else self):
                scheduler.finish_backward()

    def _walk_to(self, position: int) -> None:
        while self._position > position:
            self._position -= 1
            mark = self._marks[self._position]
            if isinstance(mark, Checkpoint):
                self._end_checkpoint(mark)
            elif mark.is_exit:
                self._begin_unit(mark.unit, self._position)
            else:
                self._end_unit(mark, self._position)

    def _end_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Do what its backward has not done on this rank."""
        tape, checkpoint.tape = checkpoint.tape, None
        if not self._is_complete:  # Then no rank can have run it.
            return
        if tape is None:
            tape = Tape()
            with torch.enable_grad():
                for scheduler, unit, module in checkpoint.calls:
                    if module is None:
                        scheduler.leave(None)
                    else:
                        scheduler.enter(unit, module, (), {}, tape)
        if not tape.was_walked:
            tape._position = len(tape._marks)
            with torch.no_grad():
                tape._finish()
        for scheduler in tape._schedulers:
            if not self._schedulers.get(scheduler):  # No later reduction of its own would free it.
                scheduler.streams.free_scatter_input()

    def _begin_unit(self, unit: Unit, position: int) -> None:
        unit.owes_reduction |= self._is_complete
        unit.unshard()
        for upcoming in unit.backward_prefetch or self._upcoming(position):
            upcoming.prefetch()

    def _end_unit(self, mark: _Mark, position: int) -> None:
        unit, _, was_in_use = mark
        if position == self._first_entry[unit] and unit not in self._reduced_later:
            unit.finish_backward()
        elif unit.reshards_between_passes and not was_in_use and [unit] != self._upcoming(position):
            unit.reshard_in_backward()

    def _upcoming(self, position: int) -> list[Unit]:
        """The unit, if any, whose backward begins next below the same root."""
        for earlier in range(position - 1, -1, -1):
            if earlier + 1 in self._root_entries:
                break
            mark = self._marks[earlier]
            if isinstance(mark, _Mark) and mark.is_exit:
                return [mark.unit]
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
