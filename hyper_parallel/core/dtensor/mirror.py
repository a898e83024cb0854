"""Views that could not be views.

`x[2:7]` on a sharded dim is a view of a gathered copy of `x`. A `Mirror` keeps the two in step:
a write to the copy goes back to `x` at once, and a write to `x` marks the copy stale, so that it
is gathered again when it is next used. Refreshing at once instead would make the collectives
depend on when each rank's garbage collector frees the view.
"""

import functools
import weakref

import torch
from torch import Tensor

from .layout import Layout
from .route import move

# By the id of the storage that they copy. Empty in most programs, and then writes skip all this.
live_mirrors: dict[int, set[weakref.ref["Mirror"]]] = {}


def _drop(key: int, reference: weakref.ref["Mirror"]) -> None:
    live_mirrors[key].discard(reference)
    if not live_mirrors[key]:
        del live_mirrors[key]


def write_back(local: Tensor, layout: Layout, copy: Tensor, copy_layout: Layout) -> None:
    values = move(copy, copy_layout, layout)
    for dim, stride in enumerate(local.stride()):
        if stride == 0 and local.shape[dim] > 1:
            local, values = local.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    local.copy_(values)


class Mirror:
    def __init__(
        self,
        local: Tensor,
        layout: Layout,
        parent: "Mirror | None",
        copy: Tensor,
        copy_layout: Layout,
    ) -> None:
        self.local, self.layout, self.parent = local, layout, parent
        self.copy, self.copy_layout = copy, copy_layout
        self.storage = local.untyped_storage()
        self.stale = False
        reference = weakref.ref(self, functools.partial(_drop, id(self.storage)))
        live_mirrors.setdefault(id(self.storage), set()).add(reference)

    def refresh(self) -> None:
        if self.parent is not None:
            self.parent.refresh()
        if self.stale:
            with torch.no_grad():
                write_back(self.copy, self.copy_layout, self.local, self.layout)
            _mark_stale(self.copy, self)
            self.stale = False


def _mark_stale(local: Tensor, writer: Mirror | None) -> None:
    for reference in list(live_mirrors.get(id(local.untyped_storage()), ())):
        mirror = reference()
        if mirror is not None and mirror is not writer:
            mirror.stale = True


def note_writes(written: list[tuple[Tensor, Mirror | None]]) -> None:
    """Pass on one operator's writes to shards, each a view of its mirror's copy if it has one."""
    # A copy goes back whole, over the writes to other views; so each is brought up to date first.
    kept = [local.clone() if mirror and len(written) > 1 else None for local, mirror in written]
    for local, _ in written:
        _mark_stale(local, None)
    for (local, mirror), values in zip(written, kept, strict=True):
        if mirror and values is not None:
            mirror.refresh()
            local.copy_(values)
            _mark_stale(local, None)
        while mirror is not None:
            write_back(mirror.local, mirror.layout, mirror.copy, mirror.copy_layout)
            _mark_stale(mirror.local, mirror)
            mirror = mirror.parent
