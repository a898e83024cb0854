"""A list of counted calls: narrow it, and assert on it."""

import fnmatch
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.testing.counting.record import (
    KINDS,
    PHASES,
    Record,
    calls_table,
    check_kind,
    table,
)
from hyper_parallel.testing.counting.snapshot import check_snapshot

Group = dist.ProcessGroup | DeviceMesh | Iterable[int]


class CommLog:
    def __init__(self, records: list[Record], names: Mapping[nn.Module, str] | None) -> None:
        self.records = records
        self._names = names

    def __str__(self) -> str:
        return calls_table(self.records)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(get_total_counts()={self.get_total_counts()})"

    def get_total_counts(self) -> int:
        return len(self.records)

    def get_comm_counts(self) -> Counter[Any]:
        """Calls by op packet, under the keys of torch's `CommDebugMode`. Unseen keys read 0."""
        return Counter(record.key for record in self.records)

    comm_counts = property(get_comm_counts)

    def where(
        self,
        *,
        group: Group | None = None,
        phase: str | None = None,
        module: str | nn.Module | None = None,
        kind: str | None = None,
    ) -> "CommLog":
        """The calls so far that meet all the conditions.

        `group` is a process group, a mesh axis such as `mesh["tp"]`, or global ranks. `module` is
        a module, its name, or a pattern such as `"layers.*.mlp"`; it includes the modules below.
        """
        records = list(self.records)
        if group is not None:
            ranks = _ranks_of(group)
            records = [record for record in records if ranks == set(record.ranks)]
        if phase is not None:
            if phase not in PHASES:
                raise ValueError(f"phase must be 'forward' or 'backward', not {phase!r}")
            records = [record for record in records if record.phase == phase]
        if module is not None:
            names = self._names_within(module)
            records = [record for record in records if record.module in names]
        if kind is not None:
            check_kind(kind)
            records = [record for record in records if record.kind == kind]
        return CommLog(records, self._names)

    def _names_within(self, wanted: str | nn.Module) -> Collection[str]:
        if self._names is None:
            raise ValueError("narrowing by module needs the model: use CommMode(model)")
        found = [
            module
            for module, name in self._names.items()
            if wanted in (module, name)
            or (isinstance(wanted, str) and fnmatch.fnmatchcase(name, wanted))
        ]
        if not found:
            label = repr(wanted) if isinstance(wanted, str) else f"this {type(wanted).__name__}"
            examples = ", ".join(list(self._names.values())[1:9]) or "only the root, ''"
            raise ValueError(f"{label} is no module of the model. It has, among others: {examples}")
        return {self._names[m] for module in found for m in module.modules() if m in self._names}

    def assert_counts(self, **kinds: int) -> None:
        """Assert the number of calls of each kind. A kind that is not named must have none."""
        __tracebackhide__ = True
        self._assert_totals("calls", kinds, lambda record: 1)

    def assert_bytes(self, **kinds: int) -> None:
        """Assert the summed `nbytes` of each kind. A kind that is not named must have none."""
        __tracebackhide__ = True
        self._assert_totals("bytes", kinds, lambda record: record.nbytes)

    def _assert_totals(
        self, unit: str, expected: dict[str, int], weight: Callable[[Record], int]
    ) -> None:
        __tracebackhide__ = True
        for kind, amount in expected.items():
            check_kind(kind)
            if isinstance(amount, str) or not amount >= 0:
                raise ValueError(f"{kind} must be a number of {unit}, 0 or more, not {amount!r}")
        actual: Counter[str] = Counter()
        for record in self.records:
            actual[record.kind] += weight(record)
        rows = [(k, expected.get(k, 0), actual[k]) for k in KINDS if k in expected or actual[k]]
        wrong = {kind: (wanted, seen) for kind, wanted, seen in rows if wanted != seen}
        if not wrong:
            return
        summary = "; ".join(
            f"{k}: expected {wanted}, got {seen}" for k, (wanted, seen) in wrong.items()
        )
        lines = [
            f"wrong number of {unit}. {summary}",
            table([("kind", "expected", "actual"), *rows], "  "),
        ]
        if involved := [record for record in self.records if record.kind in wrong]:
            lines += ["The calls of the kinds that differ:", calls_table(involved, "  ")]
        raise AssertionError("\n".join(lines))

    def assert_snapshot(self, name: str | None = None) -> None:
        """Compare with a text file beside the test. `--ranks-update-snapshots` writes it."""
        __tracebackhide__ = True
        check_snapshot(self.records, name)


def _ranks_of(group: Group) -> set[int]:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            axis = group.mesh_dim_names[-1] if group.mesh_dim_names else "tp"
            raise ValueError(f"this mesh has {group.ndim} axes: pass one, as in mesh[{axis!r}]")
        group = group.get_group()
    if isinstance(group, dist.ProcessGroup):
        return set(dist.get_process_group_ranks(group))
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        return set()
    ranks = set(group) if isinstance(group, Iterable) else {None}
    if not all(isinstance(rank, int) for rank in ranks):
        raise TypeError(
            f"group must be a process group, an axis such as mesh['tp'], or ranks, not {group!r}"
        )
    return ranks
