"""One backward's way along a tape: which unit is gathered, freed and reduced, and when."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_parallel.core import _torch
from hyper_parallel.core.fully_shard.checkpoints import Region
from hyper_parallel.core.fully_shard.streams import Streams
from hyper_parallel.core.fully_shard.unit import Unit

START = -1  # Before the first mark, and so outside any checkpoint.


class Mark(NamedTuple):
    """Where forward entered or left a unit."""

    unit: Unit
    is_exit: bool
    region: Region | None
    is_first_entry: bool = False
    begins_root: bool = False
    was_in_use: bool = False  # On entry: an earlier call left the unit gathered for this one.


class Walk:
    def __init__(self, marks: list[Mark], reduced_later: set[Unit]) -> None:
        self.backward_id = _torch.current_backward_id()
        self.creates_graph = torch.is_grad_enabled()
        # False in `autograd.grad`, which may ask for no parameter.
        self.is_complete = _torch.backward_reaches_all_leaves()
        self._marks = marks
        self._position = len(marks)
        self._reduced_later = reduced_later
        self._reducing_on: Streams | None = None
        self._gathered: set[Region] = set()
        # With the first entries of the units that the recomputation has yet to call.
        self._recomputed: dict[Region, dict[Unit, int]] = {}

    def go_to(self, goal: int) -> None:
        while self._position > max(goal, 0):
            mark = self._marks[self._position - 1]
            if mark.region is not None:
                self._gather(mark.region)
                if not mark.is_exit and goal >= mark.region.start and self._is_needed(mark.region):
                    return
            self._position -= 1
            if mark.is_exit:
                self.begin_unit(mark.unit, self._position)
            else:
                self._end_unit(mark, self._position)

    def begin_unit(self, unit: Unit, position: int) -> None:
        unit.owes_reduction |= self.is_complete
        unit.unshard()
        for upcoming in unit.backward_prefetch or self._upcoming(position):
            upcoming.prefetch()

    def _end_unit(self, mark: Mark, position: int) -> None:
        unit = mark.unit
        if mark.is_first_entry and unit not in self._reduced_later:
            if self._reducing_on is not None:  # Also for a frozen unit, or another root's.
                self._reducing_on.free_scatter_input()
            self._reducing_on = unit.streams
            unit.finish_backward()
        elif unit.reshards_between_passes and not mark.was_in_use:
            # An older tape is likely to begin with the unit that this one did.
            upcoming = self._upcoming(position) if position else [self._marks[-1].unit]
            if [unit] != upcoming:
                unit.reshard_in_backward()

    def _upcoming(self, position: int) -> list[Unit]:
        """The unit, if any, whose backward begins next below the same root."""
        while not self._marks[position].begins_root:
            position -= 1
            if self._marks[position].is_exit:
                return [self._marks[position].unit]
        return []

    def _gather(self, region: Region) -> None:
        """See Note [Checkpoints] in checkpoints.py."""
        if region not in self._gathered:
            self._gathered.add(region)
            marks = self._marks[region.start : region.stop]
            if region.placeholders or any(mark.is_exit for mark in marks):
                for unit in region.first_entry:
                    unit.unshard()
                    unit.on_recomputation = partial(self._on_recomputed_call, region, unit)

    def _is_needed(self, region: Region) -> bool:
        return region.is_nested or region not in self._recomputed

    def before_recomputation(self, region: Region) -> None:
        self.go_to(region.start)
        self._recomputed[region] = region.first_entry.copy() if region.is_reentrant else {}

    def _on_recomputed_call(
        self, region: Region, unit: Unit, inputs: tuple, is_nested: bool
    ) -> None:
        """A reentrant checkpoint's backward runs these new nodes, and so can free unit by unit."""
        region.is_nested |= is_nested
        position = self._recomputed.get(region, {}).pop(unit, None)
        if position is not None:
            for node in nodes_of(inputs):
                node.register_prehook(lambda _: self.go_to(position))


def nodes_of(inputs: tuple) -> list[Any]:
    return [value.grad_fn for value in inputs if isinstance(value, Tensor) and value.grad_fn]
