"""What a rank tells the hub about one operation."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

# Bytes themselves, or their offset and length in the arena.
Piece = bytes | tuple[int, int]
Shape = tuple[int, ...]
P2P = ("send", "recv")


class Request(NamedTuple):
    """`root` and `peer` are global ranks. It travels as a plain tuple, which pickles faster."""

    kind: str
    dtype: str = ""
    # The shape of one rank's share, or of each rank's where they differ.
    shapes: tuple[Shape, ...] = ()
    reduce_op: str | None = None
    root: int | None = None
    peer: int | None = None
    tag: int = 0
    # The order of a dense tensor's dims in memory, where that is not the usual one.
    dim_order: tuple[int, ...] | None = None
    # Elements for and from each rank of the group.
    gives: Sequence[int] = ()
    takes: Sequence[int] = ()
    itemsize: int = 1
    site: tuple[str, int, str] = ("<unknown>", 0, "<unknown>")

    def name(self, group: str) -> str:
        """`all_reduce on [0-3]`, or `send to rank 1`."""
        if self.kind not in P2P:
            return f"{self.kind} on {group}"
        peer = "any rank" if self.peer is None else f"rank {self.peer}"
        return f"{self.kind} {'to' if self.kind == 'send' else 'from'} {peer}"

    def describe(self, group: str) -> str:
        details = [self.name(group)]
        if self.dtype:
            details.append(self.dtype + "".join(str(list(shape)) for shape in self.shapes))
        if self.reduce_op not in (None, "SUM"):
            details.append(str(self.reduce_op))
        if self.root is not None:
            details.append(f"root {self.root}")
        if self.tag:
            details.append(f"tag {self.tag}")
        if self.dim_order:
            details.append(f"dims stored in the order {list(self.dim_order)}")
        return ", ".join(details)


def queue_of(group: str, first: Request, batched: bool) -> Hashable:
    """Collectives and batches share their group's queue. Unbatched p2p has one for each peer."""
    return (group, first.peer) if first.kind in P2P and not batched else group
