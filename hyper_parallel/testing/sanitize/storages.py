"""Who last used each storage, and what a caching allocator would do with it once it is freed.

Such an allocator hands freed memory straight to the next allocation on the stream that allocated
it. Any other stream that was still using it, and was not named in `record_stream`, then races with
the new owner.
"""

import dis
import sys
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

from hyper_parallel.testing._torch import hidden_from_dynamo
from hyper_parallel.testing.sanitize.clocks import Step, Timeline
from hyper_parallel.testing.sanitize.tensors import Region, is_pinned, overlap
from hyper_parallel.testing.source import Site, is_user_file, user_site

if TYPE_CHECKING:
    from hyper_parallel.testing.sanitize.streams import Device


class Access(NamedTuple):
    step: Step
    written: bool


class EarlyFree(NamedTuple):
    """Memory that went back to `home` while `use`, on another stream, may not have run yet."""

    use: Access
    home: Timeline
    action: str
    site: Site


class Block(weakref.ref):
    """One storage. `home` is the stream that allocated it, or None to take any free as safe."""

    __slots__ = ("history", "home", "inherited", "key", "pinned", "recorded")

    key: int
    home: Timeline | None
    pinned: bool
    # For each timeline, the latest step for each (written, region), oldest first.
    history: dict[Timeline, dict[tuple[bool, Region], Step]]
    inherited: tuple[EarlyFree, ...]
    recorded: tuple[Timeline, ...]

    def conflict(self, timeline: Timeline, written: bool, region: Region) -> Access | None:
        """An earlier access that nothing orders before this one."""
        for other, accesses in self.history.items():
            if other is timeline:
                continue
            for (was_written, where), step in reversed(accesses.items()):
                if timeline.follows(step):
                    break
                if (written or was_written) and overlap(region, where):
                    return Access(step, was_written)
        return None

    def add(self, step: Step, written: bool, region: Region) -> None:
        accesses = self.history.get(step[0])
        key = written, region
        if accesses is None:
            self.history[step[0]] = {key: step}
        else:
            accesses.pop(key, None)
            accesses[key] = step

    def latest(self) -> Iterator[Access]:
        """The last access on each timeline."""
        for accesses in self.history.values():
            (written, _), step = next(reversed(accesses.items()))
            yield Access(step, written)


class Storages:
    def __init__(self, device: "Device") -> None:
        self.device = device
        self.blocks: dict[int, Block] = {}
        # By home stream, then by the stream that may still be using the memory.
        self._pools: dict[Timeline, dict[Timeline, EarlyFree]] = {}
        # An outright free. It waits here to be reported, because a finalizer cannot raise.
        self.fault: EarlyFree | None = None

    def block(self, storage: torch.UntypedStorage) -> Block:
        """The block of `storage`. One that was not seen being made has no known home."""
        block = self.blocks.get(id(storage))
        if block is None:
            block = self.blocks[id(storage)] = Block(storage, self._collected)
            block.key = id(storage)
            block.pinned = is_pinned(storage)
            block.home = None
            block.history = {}
            block.inherited = block.recorded = ()
        return block

    def allocate(self, block: Block, home: Timeline | None, nbytes: int) -> None:
        if block.pinned:
            return
        block.home = home
        if home is not None and nbytes and (pool := self._pools.get(home)):
            block.inherited = tuple(f for f in pool.values() if not home.follows(f.use.step))
            if not block.inherited:
                pool.clear()

    def record_stream(self, storage: torch.UntypedStorage, stream: Timeline) -> None:
        block = self.block(storage)
        if stream not in block.recorded:
            block.recorded += (stream,)

    def release(self, block: Block, action: str, outright: bool) -> None:
        """Give `block`'s memory back to its stream.

        That is harmless if the stream waits for the other users before it writes to new memory, and
        FSDP relies on it. But the default stream, where nearly every operator allocates, should
        have waited before it frees its own memory outright.
        """
        home = block.home
        for use in block.latest():
            step = use.step
            # A backend keeps the buffers of its operations alive.
            if home is None or step.in_flight:
                continue
            if any(stream.follows(step) for stream in (home, *block.recorded)):
                continue
            free = EarlyFree(use, home, action, user_site())
            if outright and home is self.device.current is self.device.default:
                self.fault = self.fault or free
            pool = self._pools.setdefault(home, {})
            if step.timeline not in pool or pool[step.timeline].use.step.tick < step.tick:
                pool[step.timeline] = free
        block.history = {}
        block.inherited = block.recorded = ()

    @hidden_from_dynamo
    def _collected(self, block: Block) -> None:
        self.blocks.pop(block.key, None)
        if len(block.history) > (block.home in block.history):
            self.release(block, "frees it", _unbinding_a_name())


def _unbinding_a_name() -> bool:
    """Whether the user's `del` or assignment drops the storage, rather than the end of a scope."""
    frame = sys._getframe(1).f_back
    if frame is None or not is_user_file(frame.f_code.co_filename):
        return False
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(("DELETE_", "STORE_"))
