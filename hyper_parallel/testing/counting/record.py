"""One counted call, and tables of them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from hyper_parallel.testing.findings import spans
from hyper_parallel.testing.source import Site

KINDS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "send",
    "recv",
    "barrier",
)
PHASES = ("forward", "backward")


class Record(NamedTuple):
    """`ranks` and `peer` are global ranks. `key` is the op packet that the call counts under."""

    kind: str
    ranks: tuple[int, ...]
    nbytes: int
    dtype: torch.dtype | None
    phase: str
    module: str | None
    peer: int | None
    key: Any
    site: Site

    @property
    def location(self) -> str:
        return self.site.location

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.") if self.dtype else "-"


def check_kind(kind: object) -> None:
    if kind not in KINDS:
        raise ValueError(f"{kind!r} is not a kind of call. The kinds are: {', '.join(KINDS)}")


def table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    """Aligned columns, numbers to the right. The first row is the header."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    sides = [">" if isinstance(cell, int) else "<" for cell in rows[-1]]
    lines = (
        "  ".join(f"{c!s:{side}{width}}" for c, side, width in zip(row, sides, widths, strict=True))
        for row in rows
    )
    return "\n".join(indent + line.rstrip() for line in lines)


def calls_table(records: Iterable[Record], indent: str = "") -> str:
    """Like calls from one line share a row."""
    calls: Counter[tuple[Any, ...]] = Counter()
    nbytes: Counter[tuple[Any, ...]] = Counter()
    for record in records:
        row = record.kind, record.ranks, record.dtype_name, record.phase, record.module, record.site
        calls[row] += 1
        nbytes[row] += record.nbytes
    if not calls:
        return f"{indent}no calls"
    rows: list[Sequence[object]] = [
        ("kind", "calls", "bytes", "group", "dtype", "phase", "module", "source")
    ]
    for row, count in calls.items():
        kind, ranks, dtype, phase, module, site = row
        name = {None: "-", "": "(root)"}.get(module, module)
        rows.append((kind, count, nbytes[row], f"[{spans(ranks)}]", dtype, phase, name, site))
    return table(rows, indent)
