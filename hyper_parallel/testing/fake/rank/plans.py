"""Check a call once, and remember the result for the calls that repeat it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hyper_parallel.testing.calls import Call
from hyper_parallel.testing.fake.rank.arguments import lacking, make_request
from hyper_parallel.testing.fake.request import P2P, Request, queue_of
from hyper_parallel.testing.fake.rules import Rules
from hyper_parallel.testing.findings import Evidence, Finding
from hyper_parallel.testing.ranks.link import Link
from hyper_parallel.testing.source import Site

_MOST_PLANS = 4096


@dataclass(eq=False)
class FakeGroup:
    """`key` is the same on every rank. A warm group made calls before this test."""

    key: str
    ranks: tuple[int, ...]
    rules: Rules
    label: str
    warm: bool = False


class Plan:
    """What a call or batch asks for, less its data. The hub knows it by `number`."""

    def __init__(
        self, number: int, rank: int, group: FakeGroup, requests: list[Request], batched: bool
    ) -> None:
        first = requests[0]
        self.number, self.group, self.requests = number, group, requests
        self.is_p2p = first.kind in P2P
        self.queue = queue_of(group.key, first, batched)
        self.names = [request.name(group.label) for request in requests]
        self.name = "batch_isend_irecv" if self.is_p2p and batched else self.names[0]
        self.started = [
            Evidence(rank, f"started {name}", Site(*request.site))
            for name, request in zip(self.names, requests, strict=True)
        ]


class Plans:
    def __init__(self, rank: int, link: Link) -> None:
        self._rank, self._link = rank, link
        self._known: dict[tuple[Any, ...], Plan] = {}
        self.groups: set[FakeGroup] = set()

    def find(self, group: FakeGroup, calls: Sequence[Call], batched: bool) -> Plan:
        __tracebackhide__ = True
        key: list[Any] = [group, batched]
        for call in calls:
            key += call.site, call.kind, call.reduce_op, call.root, call.peer, call.tag, call.splits
            for inputs, outputs in call.parts:
                key.append(len(inputs))
                for tensor in inputs if inputs is outputs else (*inputs, *outputs):
                    key += tensor.shape, tensor.dtype
                    if not tensor.is_sparse:
                        key += tensor.stride(), not tensor.untyped_storage().nbytes()
        return self._known.get(tuple(key)) or self._make(tuple(key), group, calls, batched)

    def _make(self, key: Any, group: FakeGroup, calls: Sequence[Call], batched: bool) -> Plan:
        __tracebackhide__ = True
        rules, requests = group.rules, []
        for call in calls:
            for part in call.parts:
                request = make_request(call, part, group.ranks, rules)
                if lack := lacking(call, part, request, rules):
                    evidence = Evidence(self._rank, request.describe(group.label), call.site)
                    self._link.report(Finding("unportable", f"{rules.name} {lack}", [evidence]))
                requests.append(request)
        if group not in self.groups:
            self.groups.add(group)
            self._link.queue("group", group.key, group.ranks, rules.name, group.label, group.warm)
        if len(self._known) == _MOST_PLANS:
            self._known.clear()
        plan = self._known[key] = Plan(len(self._known), self._rank, group, requests, batched)
        self._link.queue("plan", plan.number, group.key, batched, list(map(tuple, requests)))
        return plan
