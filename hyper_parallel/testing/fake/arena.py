"""The shared memory that large messages pass through.

It is an anonymous memory file: it has no name to leak, does not count against `/dev/shm`, and
costs only the pages that are touched.
"""

import mmap
import os
from collections import defaultdict

from hyper_parallel.testing.fake.request import Piece

_ADDRESS_SPACE = 2**44
_KEPT_BETWEEN_TESTS = 256 * 2**20


class Arena:
    """One mapping of the file, which has a region for each rank to write."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.descriptor = descriptor
        self._map = mmap.mmap(descriptor, 0)
        self._map.madvise(mmap.MADV_DONTDUMP)
        self.memory = memoryview(self._map)
        self.region_bytes = len(self._map) // size

    @classmethod
    def create(cls, size: int) -> "Arena":
        physical = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        region = min(4 * physical, _ADDRESS_SPACE // size) // mmap.PAGESIZE * mmap.PAGESIZE
        descriptor = os.memfd_create("hyper_parallel")
        os.ftruncate(descriptor, region * size)
        return cls(descriptor, size)

    def view(self, piece: Piece) -> bytes | memoryview:
        if isinstance(piece, bytes):
            return piece
        offset, nbytes = piece
        return self.memory[offset : offset + nbytes]

    def trim(self) -> None:
        """Give the pages back if there are many. Touching fresh ones is slow, so a few stay."""
        if os.fstat(self.descriptor).st_blocks * 512 > _KEPT_BETWEEN_TESTS:
            self._map.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        os.close(self.descriptor)
        del self.memory, self._map


class Region:
    """One rank's allocator. Blocks are powers of two, whose unused tails are never touched."""

    def __init__(self, arena: Arena, rank: int) -> None:
        self._next = rank * arena.region_bytes
        self._end = self._next + arena.region_bytes
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def allocate(self, nbytes: int) -> tuple[int, int]:
        bits = _block_bits(nbytes)
        if self._free[bits]:
            return self._free[bits].pop(), nbytes
        if self._next + (1 << bits) > self._end:
            raise MemoryError(f"no room for a message of {nbytes} bytes beside those in flight")
        self._next += 1 << bits
        return self._next - (1 << bits), nbytes

    def free(self, block: tuple[int, int]) -> None:
        self._free[_block_bits(block[1])].append(block[0])


def _block_bits(nbytes: int) -> int:
    return max(6, (nbytes - 1).bit_length())
