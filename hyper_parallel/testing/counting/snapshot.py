"""Compare a rank's calls with its part of a snapshot file, or rewrite that part.

Each rank does so by itself, with no communication: any subset of the ranks may take a snapshot.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

from hyper_parallel.testing import options
from hyper_parallel.testing.counting import snapshot_format as text
from hyper_parallel.testing.counting.record import Record, calls_table
from hyper_parallel.testing.counting.snapshot_format import Row, Snapshot
from hyper_parallel.testing.options import RunningTest
from hyper_parallel.testing.source import user_site
from hyper_parallel.testing.world import World

UPDATE = "--ranks-update-snapshots"


class _Taken:
    """The snapshots of the running test."""

    test: RunningTest | None = None
    unnamed = 0
    written: dict[Path, Counter[Row]] = {}  # noqa: RUF012


def _file_name(label: str) -> str:
    """Safe on any file system. A digest keeps apart the labels that had to be changed."""
    safe = re.sub(r"[^\w.,=+\[\]-]", "_", label, flags=re.ASCII)[:120].lstrip(".")
    if safe != label:
        safe += "-" + hashlib.sha256(label.encode(errors="replace")).hexdigest()[:8]
    return f"{safe}.txt"


def _path(test: RunningTest | None, name: str | None) -> Path:
    if test is not _Taken.test or test is None:
        _Taken.test, _Taken.unnamed, _Taken.written = test, 0, {}
    if test is None:
        site = user_site()
        source, label = Path(site.file), site.function.strip("<>")
    else:
        source, label = test.path, test.nodeid.partition("::")[2].replace("::", ".")
    if name is None:
        _Taken.unnamed += 1
        name = str(_Taken.unnamed) if _Taken.unnamed > 1 else ""
    return (
        source.parent / "snapshots" / source.stem / _file_name(f"{label}.{name}" if name else label)
    )


def check_snapshot(records: list[Record], name: str | None) -> None:
    __tracebackhide__ = True
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"a snapshot's name must be a string that is not empty, not {name!r}")
    world = World.active
    test, settings = (
        (world.test, world.options) if world else (options.session_test, options.session_options)
    )
    path = _path(test, name)
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    group = functools.cache(functools.partial(text.describe_group, size=size))
    rows = [text.row_of(record, rank, group(record.ranks)) for record in records]
    actual = Counter(rows)
    if settings.update_snapshots:
        if _Taken.written.setdefault(path, actual) != actual:
            raise ValueError(f"this test took two different snapshots named {name!r}")
        _update(path, rank, size, actual)
        return
    expected = _expected(path, rank, size)
    if expected == actual:
        return
    changed = [row for row in {*expected, *actual} if expected[row] != actual[row]]
    lines = [f"communication differs from the snapshot {path}", "  (- expected, + actual)"]
    for row in sorted(changed, key=Row.order):
        lines += [
            f"  {sign} {row.text(n[row])}" for sign, n in (("-", expected), ("+", actual)) if n[row]
        ]
    if surplus := [r for r, row in zip(records, rows, strict=True) if actual[row] > expected[row]]:
        lines += ["The surplus is among these calls:", calls_table(surplus, "  ")]
    raise AssertionError("\n".join([*lines, f"If the change is meant, run again with {UPDATE}."]))


def _expected(path: Path, rank: int, size: int) -> Counter[Row]:
    __tracebackhide__ = True
    if not path.exists():
        raise AssertionError(
            f"the snapshot {path} is missing: write it with {UPDATE}, and commit it"
        )
    snapshot = text.parse(path)
    if snapshot.size != size:
        raise AssertionError(
            f"the snapshot {path} is of {snapshot.size} ranks, not {size}: rewrite it with {UPDATE}"
        )
    if rank not in snapshot.by_rank:
        raise AssertionError(f"the snapshot {path} lacks rank {rank}: rewrite it with {UPDATE}")
    return snapshot.by_rank[rank]


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _update(path: Path, rank: int, size: int, rows: Counter[Row]) -> None:
    with _locked(path.parent):
        by_rank = {}
        with contextlib.suppress(FileNotFoundError, text.DamagedSnapshot):
            old = text.parse(path)
            by_rank = old.by_rank if old.size == size else {}
        if by_rank.get(rank) != rows:
            draft = path.with_suffix(".tmp")
            draft.write_text(text.render(Snapshot(size, {**by_rank, rank: rows})), encoding="ascii")
            draft.replace(path)
