"""Update a staged partition in runs, where the update is elementwise.

A run is one call of the optimizer's update. It is short enough that the update's temporaries fit
an allowance, so a long tensor takes several runs and short ones share one.

Note [Unfinished steps]
A run that raises is undone, since the host still has its state. Parameters have no such copy, so
`HostState` notes how many elements are `updated`, and up to which one they are `decayed`: weight
decay is the update's only write to a parameter before its last operation. The next pass over
that parameter does just what is left, and only then does its counter move.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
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
from hyper_parallel.core.optimizer.partition import CUT_ELEMENTS, SERIAL_ELEMENTS


class Segment(NamedTuple):
    """Elements `start` to `stop` of a parameter, all within one staged piece."""

    staged: Staged
    start: int
    stop: int

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.staged.owner.numel

    def of(self, flat: Tensor) -> Tensor:
        """This segment's part of a tensor that spans the piece."""
        return flat[self.start - self.staged.piece.start : self.stop - self.staged.piece.start]

    def state(self) -> State:
        if self.is_whole:
            return self.staged.state
        staging = self.staged.staging
        return self.staged.state | {key: self.of(flat) for key, flat in staging.items()}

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

    def limit(self, allowance: int) -> float:
        """The most elements in a run."""
        if not self.kernel.temporaries:
            return math.inf
        copies = self.kernel.temporaries + 2 * len(self.resident) + 2 * self.joined
        numel = max(1, allowance // (copies * self.dtype.itemsize * CUT_ELEMENTS)) * CUT_ELEMENTS
        return min(numel, SERIAL_ELEMENTS) if self.joined else numel


class Run:
    """One call of the update. It is planned once, and holds no parameter or gradient."""

    def __init__(
        self, adapter: ElementwiseAdapter, kind: Kind, segments: list[Segment], limit: float
    ) -> None:
        self._adapter, self._kind, self._segments = adapter, kind, segments
        self._ids = [segment.staged.param_id for segment in segments]
        self._states = [segment.state() for segment in segments]
        # Among short tensors there is room to spare, and thrift would cost time.
        if 3 * max(segment.stop - segment.start for segment in segments) > limit:
            self._states = [adapter.thrifty(kind.kernel, state) for state in self._states]
        self._counters = [state["step"] for state in self._states]
        self._cut = [(i, segment) for i, segment in enumerate(segments) if not segment.is_whole]
        self._joined: State = {}
        if kind.joined and len(segments) > 1:
            numel = sum(segment.stop for segment in segments)
            staging = segments[0].staged.staging
            joined = {key: flat.as_strided((numel,), (1,)) for key, flat in staging.items()}
            self._joined = adapter.thrifty(kind.kernel, joined)
            # Tensors that differ only in their number of rows are joined with no view of each.
            shapes = [segment.staged.owner.order.shape for segment in segments]
            alike = len({shape[1:] for shape in shapes}) == 1
            self._rows = [shape[0] for shape in shapes] if alike else []

    def __call__(self, active: Active) -> None:
        group = self._adapter.optimizer.param_groups[self._kind.group]
        params = [active[param_id][1] for param_id in self._ids]
        grads = [active[param_id][2] for param_id in self._ids]
        if self._joined and len(set(map(_torch.read_step_counter, self._counters))) == 1:
            self._update_joined(group, params, grads)
            return
        states = self._states.copy()
        for index, (staged, start, stop) in self._cut:
            elements = staged.owner.order.elements
            params[index] = elements(params[index], start, stop)
            grads[index] = elements(grads[index], start, stop)
            states[index] = state = states[index].copy()
            for key in self._kind.resident:
                state[key] = elements(state[key], start, stop)
            if stop < staged.owner.numel:  # Only the last segment counts the step.
                state["step"] = state["step"].clone()
        if self._kind.decayed:
            group = group | {"weight_decay": 0}
        self._update_apart(Work(group, params, grads, states))

    def _update_joined(self, group: Group, params: list[Tensor], grads: list[Tensor]) -> None:
        """Update neighbours as one tensor: their packed state already is one."""
        counter = self._counters[0].clone()
        if self._rows:
            flat, grad = torch.cat(params).flatten(), torch.cat(grads).flatten()
            parts = flat.view(-1, *params[0].shape[1:]).split_with_sizes(self._rows)
        else:
            flat, grad = _torch.flatten_tensors(params), _torch.flatten_tensors(grads)
            parts = tuple(_torch.unflatten_tensors(flat, params))
        try:
            self._adapter.update([Work(group, [flat], [grad], [self._joined | {"step": counter}])])
            results = [*parts, *[counter] * len(params)]
            _torch.foreach_copy_(params + self._counters, results)
        except BaseException:
            self._fetch_again(self._segments)
            raise

    def _update_apart(self, work: Work) -> None:
        _, params, _, states = work
        kernel, writes = self._kind.kernel, _torch.write_count
        # A batched kernel takes all its tensors through each operation, so the first tells all.
        watched = range(1 if kernel.batched else len(params))
        versions = [writes(params[index]) for index in watched]
        counts = [self._count(states[index]) for index in watched]
        resident = self._kind.resident if kernel.temporaries else ()
        backups = [(i, s[key], s[key].clone()) for key in resident for i, s in enumerate(states)]
        try:
            self._adapter.update([work])
        except BaseException:
            # The update starts on a tensor by counting its step.
            if begun := [index for index in watched if states[index]["step"] != counts[index]]:
                first = begun[-1]
                failed = range(first, len(params) if kernel.batched else first + 1)
                self._note_updated(self._segments[:first])
                self._fetch_again([self._segments[index] for index in failed])
                for index, tensor, backup in backups:
                    if index in failed:
                        tensor.copy_(backup)
                for index in failed:
                    states[index]["step"].sub_(1)
                    if writes(params[first]) != versions[first]:
                        self._segments[index].staged.owner.decayed = self._segments[index].stop
            raise
        if self._cut or self._kind.decayed:
            self._note_updated(self._segments if self._kind.decayed else [s for _, s in self._cut])

    @staticmethod
    def _count(state: State) -> Tensor | float:
        """The counter's present value, without making the host wait for a device."""
        counter = state["step"]
        return _torch.read_step_counter(counter) if counter.is_cpu else counter.clone()

    @staticmethod
    def _note_updated(segments: list[Segment]) -> None:
        for staged, _, stop in segments:
            staged.owner.updated = stop
            if stop == staged.owner.numel:
                staged.owner.updated = staged.owner.decayed = 0

    @staticmethod
    def _fetch_again(segments: list[Segment]) -> None:
        for segment in segments:
            for key, flat in segment.staged.staging.items():
                segment.of(flat).copy_(segment.of(segment.staged.piece.host[key]))


def plan_runs(
    adapter: ElementwiseAdapter, pieces: list[Staged], active: Active, allowance: int, packed: bool
) -> list[Run]:
    """Runs over `pieces`, in order, whose temporaries take at most `allowance` bytes each."""
    runs: list[tuple[Kind, list[Segment]]] = []
    room = 0.0
    for staged in pieces:
        group, param, _ = active[staged.param_id]
        owner = staged.owner
        kernel = adapter.kernel(adapter.optimizer.param_groups[group], param)
        resident = tuple(key for key in adapter.keys if key in owner and key not in owner.swapped)
        kind = Kind(group, owner.dtype, kernel, resident)
        if packed and _gains_by_joining(staged, kind, allowance):
            kind = kind._replace(joined=True)
        for segment in _segments(staged, kind.limit(allowance)):
            own = kind._replace(decayed=True) if segment.start < owner.decayed else kind
            numel = segment.stop - segment.start
            fits = numel <= room and own == runs[-1][0]
            if not fits or (own.joined and not segment.follows(runs[-1][1][-1])):
                runs.append((own, []))
                room = own.limit(allowance)
            runs[-1][1].append(segment)
            room -= numel
    return [Run(adapter, kind, segments, kind.limit(allowance)) for kind, segments in runs]


def _gains_by_joining(staged: Staged, kind: Kind, allowance: int) -> bool:
    """A CPU pays by the tensor and the operation, unless the update is fused."""
    owner = staged.owner
    return (
        owner.device.type == "cpu"
        and kind.kernel.temporaries > 0
        and not (kind.resident or owner.updated or owner.decayed)
        and len(owner.pieces) == 1
        and owner.cuttable
        and owner.order.is_row_major
        and owner.numel % CUT_ELEMENTS == 0
        and 2 * owner.numel <= kind._replace(joined=True).limit(allowance)
    )


def _segments(staged: Staged, limit: float) -> Iterator[Segment]:
    """What is left to update of a piece, in even parts. See Note [Unfinished steps]."""
    owner, (start, stop, _) = staged.owner, staged.piece
    if not owner.cuttable:
        yield Segment(staged, start, stop)
    elif (start := max(start, owner.updated)) < stop:
        count = max(1, math.ceil((stop - start) / limit))
        length = -((start - stop) // (count * CUT_ELEMENTS)) * CUT_ELEMENTS
        cuts = {*range(start, stop, length), stop, min(max(start, owner.decayed), stop)}
        yield from (Segment(staged, *span) for span in pairwise(sorted(cuts)))
