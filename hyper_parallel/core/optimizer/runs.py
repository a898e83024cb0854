"""Runs: the calls of an elementwise update on a staged partition.

A run is planned once, and holds no parameter or gradient.

Note [Unfinished steps]
A run that raises is undone, since the host still has its state. Parameters have no such copy, so
`HostState` notes how many elements are `updated`, and up to which one they are `decayed`: weight
decay is the update's only write to a parameter before its last operation. The next pass over
that parameter does just what is left, and only then does its counter move.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hyper_parallel.core import _torch
from hyper_parallel.core.optimizer.adapter import (
    Active,
    ElementwiseAdapter,
    Group,
    Kernel,
    State,
    Work,
)
from hyper_parallel.core.optimizer.pager import Staged


class Segment(NamedTuple):
    """Elements `start` to `stop` of a parameter, all within one staged piece."""

    staged: Staged
    start: int
    stop: int

    @property
    def numel(self) -> int:
        return self.stop - self.start

    @property
    def is_whole(self) -> bool:
        return self.numel == self.staged.owner.numel

    def of(self, flat: Tensor) -> Tensor:
        """This segment's part of a tensor that spans the piece."""
        return flat[self.start - self.staged.piece.start : self.stop - self.staged.piece.start]

    def state(self) -> State:
        if self.is_whole:
            return self.staged.state
        staging = self.staged.staging
        return self.staged.state | {key: self.of(flat) for key, flat in staging.items()}

    def fetch_again(self) -> None:
        """Undo whatever was written to this segment's staged state."""
        for key, flat in self.staged.staging.items():
            self.of(flat).copy_(self.of(self.staged.piece.host[key]))

    def follows(self, other: "Segment") -> bool:
        """Whether each staged tensor begins where that of `other` ends."""
        ours, theirs = self.staged.staging, other.staged.staging
        return ours.keys() == theirs.keys() and all(
            ours[key].storage_offset() == flat.storage_offset() + flat.numel()
            for key, flat in theirs.items()
        )


class Kind(NamedTuple):
    """What the segments of one run have in common."""

    group: int
    dtype: torch.dtype
    kernel: Kernel
    resident: tuple[str, ...]  # Elementwise state that is not swapped.
    decayed: bool = False
    joined: bool = False
    long: bool = False


class Run:
    """Updates segments as so many tensors. `thrifty` spends time to save a temporary."""

    def __init__(
        self, adapter: ElementwiseAdapter, kind: Kind, segments: list[Segment], thrifty: bool
    ) -> None:
        self._adapter, self._kind, self._segments = adapter, kind, segments
        self._ids = [segment.staged.param_id for segment in segments]
        states = [segment.state() for segment in segments]
        if thrifty:
            states = [adapter.thrifty(kind.kernel, state) for state in states]
        self._state = adapter.by_key(states)
        self._counters = self._state["step"]
        self._cut = [(i, segment) for i, segment in enumerate(segments) if not segment.is_whole]
        self._noted = segments if kind.decayed else [segment for _, segment in self._cut]

    def __call__(self, active: Active) -> None:
        self._update(
            self._adapter.optimizer.param_groups[self._kind.group],
            [active[param_id][1] for param_id in self._ids],
            [active[param_id][2] for param_id in self._ids],
        )

    def _update(self, group: Group, params: list[Tensor], grads: list[Tensor]) -> None:
        state = self._state
        if self._cut:
            state = state | {key: state[key].copy() for key in ("step", *self._kind.resident)}
        for index, (staged, start, stop) in self._cut:
            elements = staged.owner.order.elements
            params[index] = elements(params[index], start, stop)
            grads[index] = elements(grads[index], start, stop)
            for key in self._kind.resident:
                state[key][index] = elements(state[key][index], start, stop)
            if stop < staged.owner.numel:  # Only the last segment counts the step.
                state["step"][index] = self._counters[index].clone()
        if self._kind.decayed:
            group = group | {"weight_decay": 0}
        self._update_or_undo(Work(group, params, grads, state))

    def _update_or_undo(self, work: Work) -> None:
        _, params, _, state = work
        kernel, counters = self._kind.kernel, state["step"]
        # A batched kernel takes all its tensors through each operation, so the first tells all.
        watched = 1 if kernel.batched else len(params)
        counts = list(map(_count, counters[:watched]))
        writes = list(map(_torch.write_count, params[:watched]))
        resident = self._kind.resident if kernel.temporaries else ()
        backups = {key: [tensor.clone() for tensor in state[key]] for key in resident}
        try:
            self._adapter.update_alike(kernel, work)
        except BaseException:
            # The update starts on a tensor by counting its step.
            if begun := [index for index in range(watched) if counters[index] != counts[index]]:
                first = begun[-1]
                _note_updated(self._segments[:first])
                for index in range(first, len(params) if kernel.batched else first + 1):
                    segment = self._segments[index]
                    segment.fetch_again()
                    counters[index].sub_(1)
                    for key in resident:
                        state[key][index].copy_(backups[key][index])
                    if _torch.write_count(params[first]) != writes[first]:
                        segment.staged.owner.decayed = segment.stop
            raise
        _note_updated(self._noted)


class JoinedRun(Run):
    """Updates short neighbours as one tensor: their packed state already is one."""

    def __init__(
        self, adapter: ElementwiseAdapter, kind: Kind, segments: list[Segment], thrifty: bool
    ) -> None:
        super().__init__(adapter, kind, segments, thrifty)
        numel = sum(segment.numel for segment in segments)
        staging = segments[0].staged.staging
        joined = {key: flat.as_strided((numel,), (1,)) for key, flat in staging.items()}
        self._joined = adapter.by_key([adapter.thrifty(kind.kernel, joined)])
        # Tensors that differ only in their number of rows are joined with no view of each.
        shapes = [segment.staged.owner.order.shape for segment in segments]
        alike = len({shape[1:] for shape in shapes}) == 1
        self._rows = [shape[0] for shape in shapes] if alike else []

    def _update(self, group: Group, params: list[Tensor], grads: list[Tensor]) -> None:
        if len(set(map(_torch.read_step_counter, self._counters))) > 1:
            super()._update(group, params, grads)
            return
        counter = self._counters[0].clone()
        if self._rows:
            flat, grad = torch.cat(params).flatten(), torch.cat(grads).flatten()
            parts = flat.view(-1, *params[0].shape[1:]).split_with_sizes(self._rows)
        else:
            flat, grad = _torch.flatten_tensors(params), _torch.flatten_tensors(grads)
            parts = tuple(_torch.unflatten_tensors(flat, params))
        work = Work(group, [flat], [grad], self._joined | {"step": [counter]})
        try:
            self._adapter.update_alike(self._kind.kernel, work)
            _torch.foreach_copy_(params + self._counters, [*parts, *[counter] * len(params)])
        except BaseException:
            for segment in self._segments:
                segment.fetch_again()
            raise


class LongRun:
    """Updates one long piece in one call, but for the last operation, which goes by segments."""

    def __init__(self, adapter: ElementwiseAdapter, kind: Kind, segments: list[Segment]) -> None:
        self._adapter, self._kind, self._segments = adapter, kind, segments
        self._staged = segments[0].staged
        state, self._finish = adapter.postponing(self._staged.staging)
        self._state = adapter.by_key([state])
        self._lengths = [segment.numel for segment in segments]
        self._parts = [segment.state() for segment in segments]

    def __call__(self, active: Active) -> None:
        param_id, owner, (start, stop, _), state, _ = self._staged
        index, param, grad = active[param_id]
        param = owner.order.elements(param, start, stop)
        grad = owner.order.elements(grad, start, stop)
        count, writes = _torch.read_step_counter(state["step"]), _torch.write_count(param)
        group = self._adapter.optimizer.param_groups[index]
        work = Work(group, [param], [grad], self._state | {"step": [count]})
        done = 0
        try:
            self._adapter.update_alike(self._kind.kernel, work)
            for part in param.split_with_sizes(self._lengths):
                self._finish(part, self._parts[done])
                done += 1
        except BaseException:
            _note_updated(self._segments[:done])
            for segment in self._segments[done:]:
                segment.fetch_again()
            if _torch.write_count(param) != writes:
                owner.decayed = stop
            raise
        if stop == owner.numel:
            state["step"].fill_(count + 1)
        _note_updated(self._segments[-1:])


def _count(counter: Tensor) -> Tensor | float:
    """The counter's present value, without making the host wait for a device."""
    return _torch.read_step_counter(counter) if counter.is_cpu else counter.clone()


def _note_updated(segments: list[Segment]) -> None:
    for staged, _, stop in segments:
        staged.owner.updated = stop
        if stop == staged.owner.numel:
            staged.owner.updated = staged.owner.decayed = 0
