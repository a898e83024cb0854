"""What a forward records, so that its backward communicates alike on all ranks.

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
"""

import itertools
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hyper_parallel.core import _torch
from hyper_parallel.core.fully_shard.checkpoints import Checkpoints, Region
from hyper_parallel.core.fully_shard.nested import find_tensors, map_tensors
from hyper_parallel.core.fully_shard.unit import State, Unit
from hyper_parallel.core.fully_shard.walk import START, Mark, Walk, nodes_of

if TYPE_CHECKING:
    from hyper_parallel.core.fully_shard.hsdp_scheduler import HSDPScheduler

_serials = itertools.count()
# By backward. One model's walk ends before another's begins, however far a rank's hooks took it.
_latest_walked: "weakref.WeakValueDictionary[int, Tape]" = weakref.WeakValueDictionary()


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
        self._schedulers: dict[HSDPScheduler, None] = {}  # See Note [No sharded root].
        self._serial = next(_serials)
        # In a checkpoint of a kind that was not recognised, or in one that gathered nothing.
        self._is_recomputation = _torch.current_backward_id() >= 0
        self._marks: list[Mark] = []
        self._newest_region: Region | None = None
        self._newest_root = 0
        self._first_entry: dict[Unit, int] = {}
        self._boundaries: list[weakref.ref[Any]] = []
        self._inputs_require_grad = False
        self._newest_hooked = -1
        self._newest_trainable = -1  # The position of its entry.
        self._undecided: dict[int, Tensor] = {}  # See Note [Frozen units].
        self._walk: Walk | None = None  # The latest.

    @staticmethod
    def of(checkpoints: Checkpoints) -> "Tape | None":
        return getattr(checkpoints.outermost, "_hsdp_tape", None)

    @property
    def has_trainable_unit(self) -> bool:
        return self._newest_trainable >= 0

    @property
    def root_has_trainable_unit(self) -> bool:
        return self._newest_trainable >= self._newest_root

    @property
    def was_walked(self) -> bool:
        return self._walk is not None

    def join(self, scheduler: "HSDPScheduler") -> None:
        self._schedulers[scheduler] = None
        scheduler.tapes.add(self)
        self._newest_root = len(self._marks)

    def record_entry(
        self, unit: Unit, inputs: tuple, was_in_use: bool, checkpoints: Checkpoints | None
    ) -> Region | None:
        position = len(self._marks)
        region = self._region(checkpoints) if checkpoints else None
        if region is not None:
            was_in_use |= region.first_entry.setdefault(unit, position) < position
        is_first = self._first_entry.setdefault(unit, position) == position
        self._add(Mark(unit, False, region, is_first, position == self._newest_root, was_in_use))
        if not position:
            self._inputs_require_grad = any(t.requires_grad for t in find_tensors(inputs))
        if unit.is_trainable():
            self._newest_trainable = position
        for node in nodes_of(inputs):
            if _torch.node_number(node) != self._newest_hooked:
                node.register_prehook(partial(self._on_input_gradient, position))
        return region

    def _region(self, checkpoints: Checkpoints) -> Region:
        region = self._newest_region
        if region is None or Tape.of(checkpoints) is not self:
            checkpoints.outermost._hsdp_tape = self
            region = self._newest_region = Region(len(self._marks), checkpoints)
            checkpoints.call_before_recomputation(partial(self._on_recomputation, region))
        region.is_nested |= len(checkpoints.frames) + len(checkpoints.nodes) > 1
        self._boundaries += map(weakref.ref, checkpoints.nodes)
        return region

    def _add(self, mark: Mark) -> None:
        self._marks.append(mark)
        if mark.region is not None:
            mark.region.stop = len(self._marks)

    def record_exit(
        self,
        unit: Unit,
        output: Any,
        first_node: int,
        needs_backward: Tensor | bool,
        region: Region | None,
        is_outermost: bool,
    ) -> tuple[Any, bool]:
        """`output`, made by the nodes from `first_node` on, hooked; and if backward may come."""
        nodes = _nodes_since(first_node, output)
        # Nodes newer than the output, such as an auxiliary loss's, would run before its hook.
        if is_outermost or max(nodes, default=-1) != _torch.next_node_number() - 1:
            output = map_tensors(self._add_boundary, output)
            nodes |= _nodes_since(first_node, output)  # A hook may have kept the earlier ones.
        if nodes or self._newest_trainable >= self._first_entry[unit]:
            needs_backward = True
        if isinstance(needs_backward, Tensor):
            self._undecided[len(self._marks)] = needs_backward
        if needs_backward is not False:
            hook = partial(self._on_output_gradient, unit, len(self._marks))
            self._add(Mark(unit, True, region))
            self._newest_hooked = max(nodes, default=-1)
            for node in nodes.values():
                node.register_prehook(hook)
        if is_outermost and torch.is_grad_enabled():
            return output, bool(nodes)
        return output, needs_backward is not False

    def _add_boundary(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad and torch.is_grad_enabled():
            tensor = _Boundary.apply(tensor)
            self._boundaries.append(weakref.ref(tensor.grad_fn))
        return tensor

    def _current_walk(self) -> Walk | None:
        walk = self._walk
        return walk if walk and walk.backward_id == _torch.current_backward_id() else None

    def _will_be_walked(self) -> bool:
        nodes = (reference() for reference in self._boundaries)
        return any(node is not None and _torch.will_run_in_backward(node) for node in nodes)

    def _on_output_gradient(self, unit: Unit, position: int, _grads: Any) -> None:
        walk = self._current_walk() or self._start()
        walk.go_to(position)
        if unit.state is not State.UNSHARDED:  # A branch through another device can come late.
            walk.begin_unit(unit, position)

    def _on_input_gradient(self, position: int, _grads: Any) -> None:
        if walk := self._current_walk():
            walk.go_to(position)

    def _on_recomputation(self, region: Region) -> None:
        walk = self._current_walk()
        if walk or (_torch.current_backward_id() >= 0 and self._will_be_walked()):
            # Gradients are enabled to recompute, which must not be taken for `create_graph=True`.
            with torch.set_grad_enabled(walk is not None and walk.creates_graph):
                (walk or self._start()).before_recomputation(region)

    def _start(self) -> Walk:
        for position, any_voted in self._undecided.items():
            if not any_voted:
                mark = self._marks[position]
                self._marks[position] = mark._replace(is_exit=False, was_in_use=True)
        self._undecided.clear()
        # Autograd sums a parameter's gradient over all forwards before it stores it.
        reduced_later = {
            unit
            for tape in {tape for scheduler in self._schedulers for tape in scheduler.tapes}
            if tape._serial < self._serial and tape._will_be_walked()
            for unit in tape._first_entry
        }
        walk = self._walk = Walk(self._marks, reduced_later)
        other = _latest_walked.get(walk.backward_id)
        if other and other._serial > self._serial and (newer := other._current_walk()):
            newer.go_to(START)
        _latest_walked[walk.backward_id] = self
        for scheduler in self._schedulers:
            # A recomputation's backward may run inside the user's, which is the one to finish.
            if scheduler.walk is None or not self._is_recomputation:
                scheduler.walk = walk
        _torch.call_after_backward(partial(self._end_walk, walk))
        return walk

    def _end_walk(self, walk: Walk) -> None:
        # Where `autograd.grad` asks for the inputs' gradient, its last unit can differ by rank.
        if walk.is_complete or self._inputs_require_grad:
            walk.go_to(START)
        _torch.call_after_backward(partial(self._finish, walk))  # After the other tapes' walks.

    def _finish(self, walk: Walk) -> None:
        for scheduler in reversed(self._schedulers):
            if scheduler.walk is walk:
                scheduler.finish_backward()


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
