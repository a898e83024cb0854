"""When a model's units are gathered and freed: the hooks around forward, and the end of backward.

Note [Implicit prefetch]
In forward, a unit's all-gather waits for the previous unit's copy-out but not for its computation.
The host runs ahead of the device, so the two overlap, and nothing is gathered on a guess. In
backward the order is known from the tape, and each unit starts the next one's all-gather.
"""

import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hyper_parallel.core import _torch
from hyper_parallel.core.fully_shard.callers import outermost_call
from hyper_parallel.core.fully_shard.checkpoints import Checkpoints, Region
from hyper_parallel.core.fully_shard.nested import find_tensors, map_tensors
from hyper_parallel.core.fully_shard.streams import Streams
from hyper_parallel.core.fully_shard.tape import Tape
from hyper_parallel.core.fully_shard.unit import State, Unit
from hyper_parallel.core.fully_shard.walk import Walk


class _Call(NamedTuple):
    unit: Unit
    module: nn.Module
    tape: Tape | None  # None if no backward will need hooks.
    first_node: int
    needs_backward: Tensor | bool  # See Note [Frozen units] in tape.py.
    region: Region | None


class HSDPScheduler:
    """Shared by a root unit and all the units below it."""

    def __init__(self, device: torch.device) -> None:
        self.streams = Streams(device)
        self.units: list[Unit] = []
        self.is_last_backward = True
        self.calls: list[_Call] = []
        self.tapes: weakref.WeakSet[Tape] = weakref.WeakSet()
        self.walk: Walk | None = None
        self._recording: Tape | None = None
        self._double_backward_hooks: list[RemovableHandle] = []

    def enter(self, unit: Unit, module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        in_backward = _torch.current_backward_id() >= 0
        if not self.calls:
            self._begin_forward(in_backward)
            if self.streams.device.type != "cpu":
                args, kwargs = map_tensors(lambda t: t.to(self.streams.device), (args, kwargs))
        if unit.pairing.name is None:
            _name_units(module)
        if not in_backward:
            unit.drop_stale_copy()
            unit.pairing.before_forward()
        inputs = (*args, *kwargs.values())
        has_gradients, checkpoints = torch.is_grad_enabled(), Checkpoints.under_way()
        tape = region = None
        if unit.holds:
            unit.owes_reduction |= has_gradients
        elif in_backward and unit.on_recomputation is not None:
            unit.on_recomputation(inputs, is_nested=checkpoints is not None)
        elif has_gradients or checkpoints:
            tape = self._tape(checkpoints)
        was_in_use = bool(unit.running_calls or unit.members_to_run)
        needs_backward: Tensor | bool = True
        if in_backward or not has_gradients:  # The inputs tell nothing of a backward to come.
            unit.unshard(keep_part=tape is not None and not in_backward)
        else:
            needs_backward = _unshard_and_agree(unit, tape, inputs)
        unit.prepare_forward()
        unit.running_calls += 1
        if len(unit.modules) > 1 and not unit.members_to_run:
            unit.members_to_run.update(unit.modules)
        if tape is not None:
            region = tape.record_entry(unit, inputs, was_in_use, checkpoints)
            if not (has_gradients or (checkpoints and checkpoints.nodes)):
                tape = None  # It will be recomputed, but has no backward.
        first_node = _torch.next_node_number()
        self.calls.append(_Call(unit, module, tape, first_node, needs_backward, region))
        if not in_backward:
            for upcoming in unit.forward_prefetch:
                upcoming.prefetch_for_forward()
        policy = unit.mp_policy
        if policy.param_dtype is not None and policy.cast_forward_inputs:
            args, kwargs = map_tensors(partial(_cast, policy.param_dtype), (args, kwargs))
        return args, kwargs

    def _begin_forward(self, in_backward: bool) -> None:
        if self.walk is not None and not in_backward:
            self._recover_from_failed_backward()
        if self.walk is None:
            self.streams.follow_optimizer()

    def _tape(self, checkpoints: Checkpoints | None) -> Tape:
        if self._recording is None:
            self._recording = (checkpoints and Tape.of(checkpoints)) or _shared_tape()
            self._recording.join(self)
        return self._recording

    def _pop_call(self) -> Unit:
        unit = self.calls.pop().unit
        unit.running_calls -= 1
        return unit

    def leave(self, output: Any) -> Any:
        unit, module, tape, first_node, needs_backward, region = self.calls[-1]
        output = map_tensors(partial(_detach_from_unit, unit), output)
        expects_backward = False
        if tape is not None:
            output, expects_backward = tape.record_exit(
                unit, output, first_node, needs_backward, region, is_outermost=len(self.calls) == 1
            )
        self._pop_call()
        unit.members_to_run.discard(module)
        # After a recomputation, the unit's backward is near, and the tape will free it.
        if _torch.current_backward_id() < 0:
            if not unit.members_to_run:
                unit.finish_forward(expects_backward)
            unit.date_copy()
            if not self.calls and unit.is_root and not unit.members_to_run:
                self._free_leftovers()
        if not self.calls:
            self._recording = None
        return output

    def _free_leftovers(self) -> None:
        """Of units that were prefetched and not called, and lists of which a part was not."""
        for unit in self.units:
            if unit.state is State.GATHERING or unit.members_to_run:
                unit.unshard()
                unit.members_to_run.clear()
                unit.finish_forward(torch.is_grad_enabled())

    def unwind(self, depth: int) -> None:
        """An exception has ended the forward calls beyond `depth`."""
        while len(self.calls) > depth:
            unit = self._pop_call()
            # Checkpointing ends a recomputation early with an exception of its own.
            if _torch.current_backward_id() < 0:
                unit.reshard()
        if not self.calls:
            self._recording = None
            if _torch.current_backward_id() < 0:
                for unit in self.units:
                    unit.reshard()

    def finish_backward(self) -> None:
        for unit in reversed(self.units):
            unit.awaits_double_backward = False
            unit.finish_backward()
        if self.is_last_backward:
            self.streams.wait_for_gradients()
        self.walk = None
        self._watch_for_double_backward()
        for unit in self.units:
            unit.pairing.compare()

    def _watch_for_double_backward(self) -> None:
        """A loss made of gradients alone can reach the parameters and pass no unit's output."""
        for hook in self._double_backward_hooks:
            hook.remove()
        self._double_backward_hooks = [
            param.unsharded.register_post_accumulate_grad_hook(self._on_double_backward)
            for unit in self.units
            if unit.awaits_double_backward
            for param in unit.params
            if param.unsharded.requires_grad
        ]

    def _on_double_backward(self, _param: Tensor) -> None:
        _torch.call_after_backward(self._finish_if_not_walked)

    def _finish_if_not_walked(self) -> None:
        if self.walk is None and self._double_backward_hooks:
            self.finish_backward()

    def _recover_from_failed_backward(self) -> None:
        self.walk = None
        self.streams.wait_for_gradients()
        for unit in self.units:
            unit.drop_gradients()
            unit.reshard()


def _shared_tape() -> Tape:
    """That of the outermost module's call now under way."""
    tapes = outermost_call().setdefault("<fully_shard>", {})
    backward_id = _torch.current_backward_id()
    if backward_id not in tapes or tapes[backward_id].was_walked:
        tapes[backward_id] = Tape()
    return tapes[backward_id]


def _name_units(module: nn.Module) -> None:
    for outer in (outermost_call().get("self", module), module):
        for name, member in outer.named_modules():
            unit = vars(member).get("_hsdp_unit")
            if unit is not None and unit.pairing.name is None:
                unit.pairing.name = name


def _unshard_and_agree(unit: Unit, tape: Tape | None, inputs: Any) -> Tensor | bool:
    """Gather `unit`; return whether, as far as all ranks know, a backward may need it again."""
    keep_part = tape is not None
    is_trainable = unit.is_trainable()
    if not is_trainable and tape is not None and tape.has_trainable_unit and unit.params:
        tensors = [t for t in find_tensors(inputs) if t.is_floating_point() or t.is_complex()]
        if tensors and tape.root_has_trainable_unit:
            any_voted = unit.unshard_with_vote(any(t.requires_grad for t in tensors), keep_part)
            return True if any_voted is None else any_voted
        if tensors and unit.is_root and unit.reshards_between_passes:
            unit.unshard(keep_part)
            return True
    unit.unshard(keep_part)
    return is_trainable


def _cast(dtype: torch.dtype | None, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if dtype is not None and tensor.is_floating_point() else tensor


def _detach_from_unit(unit: Unit, output: Tensor) -> Tensor:
    """An output in the policy's dtype that outlives the gathered parameters."""
    output = _cast(unit.mp_policy.output_dtype, output)
    return output.clone() if unit.owns_memory_of(output) else output
