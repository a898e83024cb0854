"""Keeping units gathered over many microbatches, for callers that drive backward themselves."""

from collections.abc import Iterable

from torch import nn

from hyper_parallel.core.fully_shard.module import units_below
from hyper_parallel.core.fully_shard.unit import Unit


class Hold:
    """While any hold on a unit lasts, it is gathered once, and backward has no hooks for it.

    So forwards and backwards may come in any order, and a backward may be split into parts.
    """

    def __init__(self, units: list[Unit]) -> None:
        self._held = units
        self._streams = list(dict.fromkeys(unit.streams for unit in units))
        for unit in units:
            unit.drop_stale_copy()
            unit.holds += 1

    def release(self) -> None:
        """Reshard, and start reducing the gradients if a forward ran with them enabled."""
        for unit in self._let_go():
            unit.reshard()
            unit.reduce_gradients()

    def wait(self) -> None:
        """Release; the shards' `.grad` may be read afterwards."""
        self.release()
        for streams in self._streams:
            streams.wait_for_gradients()

    def abort(self) -> None:
        """Reshard and forget the gradients, with no communication."""
        for unit in self._let_go():
            unit.reshard()
            unit.drop_gradients()
        self.wait()

    def _let_go(self) -> list[Unit]:
        units, self._held = self._held, []
        for unit in units:
            unit.holds -= 1
        return [unit for unit in reversed(units) if not unit.holds]


def hold_unsharded(modules: nn.Module | Iterable[nn.Module]) -> Hold:
    """Hold every unit in and below `modules`, which need not be sharded themselves."""
    return Hold(units_below([modules] if isinstance(modules, nn.Module) else modules))
