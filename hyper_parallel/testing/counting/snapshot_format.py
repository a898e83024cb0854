"""The text of a communication snapshot. `docs/counting.md` describes the format."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hyper_parallel.testing.counting.record import KINDS, PHASES, Record
from hyper_parallel.testing.findings import name_ranks, spans

VERSION = 1
_TITLE = "communication snapshot, version"
_SPANS = r"\d{1,7}(?:-\d{1,7})?(?:, \d{1,7}(?:-\d{1,7})?)*"
_HEADER = re.compile(rf"{_TITLE} (\d{{1,7}})")
_WORLD = re.compile(rf"recorded on ranks? ({_SPANS}) of (\d{{1,7}})")
_SECTION = re.compile(rf"ranks? ({_SPANS}):")
_ROW = re.compile(
    rf"({'|'.join(PHASES)}) +({'|'.join(KINDS)}) +([1-9]\d{{0,17}}) x (\d{{1,18}}) B (\S+) +"
    r"on (all|\d+ ranks \d+ apart|itself|\[[-\d, ]+\])(?: +peer ([+-]\d+|any))?"
    r'(?: +in ("(?:[^"\\]|\\.)*"))?'
)


class Row(NamedTuple):
    """Calls that are alike, described so that ranks with the same role give the same row."""

    phase: str
    kind: str
    nbytes: int
    dtype: str
    group: str
    peer: str
    module: str

    def text(self, count: int) -> str:
        peer = f"  peer {self.peer}" if self.peer else ""
        module = f"  in {self.module}" if self.module else ""
        calls = f"{count} x {self.nbytes} B {self.dtype}"
        return f"{self.phase:<8}  {self.kind:<14}  {calls}  on {self.group}{peer}{module}"

    def order(self) -> tuple[object, ...]:
        natural = re.sub(r"\d+", lambda digits: digits[0].zfill(12), self.module)
        return PHASES.index(self.phase), natural, KINDS.index(self.kind), self


class Snapshot(NamedTuple):
    size: int
    by_rank: dict[int, Counter[Row]]


class DamagedSnapshot(AssertionError):
    def __init__(self, path: Path, line: int, problem: str) -> None:
        super().__init__(
            f"{path}:{line}: damaged snapshot: {problem}\n"
            "Restore it from version control, or rewrite it with --ranks-update-snapshots."
        )


def describe_group(ranks: tuple[int, ...], size: int) -> str:
    """A mesh axis is named by its size and stride, which with the rank say who is in it."""
    members = sorted(ranks)
    if len(members) == size:
        return "all"
    if len(members) == 1:
        return "itself"
    stride = members[1] - members[0]
    regular = members == list(range(members[0], members[-1] + 1, stride))
    if regular and members[0] // stride % len(members) == 0:
        return f"{len(members)} ranks {stride} apart"
    return f"[{spans(members)}]"


def row_of(record: Record, rank: int, group: str) -> Row:
    peer = "" if record.kind not in ("send", "recv") else "any"
    if record.peer is not None:
        peer = f"{record.peer - rank:+d}"
    module = "" if record.module is None else json.dumps(record.module)
    return Row(record.phase, record.kind, record.nbytes, record.dtype_name, group, peer, module)


def render(snapshot: Snapshot) -> str:
    holders = defaultdict(list)
    for rank, rows in sorted(snapshot.by_rank.items()):
        for counted in rows.items():
            holders[counted].append(rank)
    sections = defaultdict(list)
    for (row, count), ranks in sorted(holders.items(), key=lambda item: item[0][0].order()):
        sections[tuple(ranks)].append(f"  {row.text(count)}")
    lines = [
        f"{_TITLE} {VERSION}",
        f"recorded on {name_ranks(snapshot.by_rank)} of {snapshot.size}",
    ]
    for section in sorted(sections, key=lambda ranks: (-len(ranks), ranks)):
        lines += ["", f"{name_ranks(section)}:", *sections[section]]
    return "\n".join(lines) + "\n"


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    # Undecodable bytes fit no pattern, so they are reported at their own line.
    for number, line in enumerate(data.decode(encoding, "replace").splitlines(), 1):
        if line.strip():
            yield number, line.strip()


def _ranks(text: str, size: int) -> set[int] | None:
    bounds = [[int(bound) for bound in span.split("-")] for span in text.split(", ")]
    if not all(span[0] <= span[-1] < size for span in bounds):
        return None
    return {rank for span in bounds for rank in range(span[0], span[-1] + 1)}


def parse(path: Path) -> Snapshot:
    lines = _lines(path)
    number, line = next(lines, (1, ""))
    if not (header := _HEADER.fullmatch(line)):
        raise DamagedSnapshot(path, number, f"expected '{_TITLE} {VERSION}', got {line[:80]!r}")
    if int(header[1]) != VERSION:
        raise ValueError(
            f"{path}:{number}: this snapshot has version {header[1]}, and this release reads "
            f"version {VERSION}: upgrade hyper-parallel"
        )
    number, line = next(lines, (number + 1, ""))
    if not (world := _WORLD.fullmatch(line)) or not (recorded := _ranks(world[1], int(world[2]))):
        raise DamagedSnapshot(
            path, number, f"expected 'recorded on ranks ... of N', got {line[:80]!r}"
        )
    snapshot = Snapshot(int(world[2]), {rank: Counter() for rank in recorded})
    ranks: set[int] | None = None
    for number, line in lines:
        if section := _SECTION.fullmatch(line):
            ranks = _ranks(section[1], snapshot.size)
            if not ranks or not ranks <= recorded:
                raise DamagedSnapshot(
                    path, number, f"{line[:80]!r} names ranks that were not recorded"
                )
        elif ranks and (found := _ROW.fullmatch(line)) and line.isascii():
            phase, kind, count, nbytes, *rest = found.groups("")
            row = Row(phase, kind, int(nbytes), *rest)
            for rank in ranks:
                snapshot.by_rank[rank][row] += int(count)
        else:
            expected = "a call or 'ranks ...:'" if ranks else "'ranks ...:'"
            raise DamagedSnapshot(path, number, f"expected {expected}, got {line[:80]!r}")
    return snapshot
