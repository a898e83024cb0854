"""Copy a rank's inputs out for the hub, and the results that it names back in."""

from collections.abc import Sequence

from torch import Tensor

from hyper_parallel.testing.fake.arena import Arena, Region
from hyper_parallel.testing.fake.rank import buffers
from hyper_parallel.testing.fake.request import Piece

# Up to this many bytes for the whole group, data travels inside the messages.
_INLINE_BYTES = 2**14


class Staging:
    def __init__(self, arena: Arena, rank: int) -> None:
        self._arena = arena
        self._region = Region(arena, rank)
        self.free = self._region.free

    def copy_out(self, inputs: Sequence[Tensor], group_size: int) -> Piece:
        chunks = list(map(buffers.read, inputs))
        nbytes = sum(map(len, chunks))
        if nbytes * group_size <= _INLINE_BYTES:
            return b"".join(chunks)
        offset, _ = block = self._region.allocate(nbytes)
        buffers.join_into(self._arena.memory[offset : offset + nbytes], chunks)
        return block

    def copy_in(self, targets: Sequence[Tensor], pieces: Sequence[Piece]) -> None:
        if len(targets) == 1:
            buffers.write(targets[0], list(map(self._arena.view, pieces)))
        elif targets:
            for target, piece in zip(targets, pieces, strict=True):
                buffers.write(target, [self._arena.view(piece)])
