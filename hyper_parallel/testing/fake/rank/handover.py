"""Pass buffers from the user to an asynchronous call, and back."""

from collections.abc import Callable, Sequence

from torch import Tensor

from hyper_parallel.testing import _torch
from hyper_parallel.testing.calls import Part
from hyper_parallel.testing.fake.rank.ownership import Claim, Ownership
from hyper_parallel.testing.fake.rank.pending import Pending
from hyper_parallel.testing.fake.rank.staging import Staging
from hyper_parallel.testing.fake.request import Piece
from hyper_parallel.testing.findings import Evidence, Finding
from hyper_parallel.testing.ranks.link import Link
from hyper_parallel.testing.source import Site

Wait = Callable[[Pending, Site | None], None]


class Handover:
    def __init__(self, ownership: Ownership, staging: Staging, link: Link) -> None:
        self._ownership, self._staging, self._link = ownership, staging, link

    def check_free(self, pending: Pending, index: int, part: Part, wait: Wait) -> None:
        """A call may take over a buffer only from one that its own queue runs before it."""
        __tracebackhide__ = True
        plan, rank = pending.plan, self._ownership.rank
        site = plan.started[index].site
        for tensors, writes in zip(part, (False, True), strict=True):
            for tensor in tensors:
                for claim in self._ownership.conflicts(tensor, writes):
                    owner = claim.owner
                    in_order = owner.plan.queue == plan.queue and plan.group.rules.streams
                    if in_order and owner is not pending:
                        wait(owner, site)
                        continue
                    handed = Evidence(rank, f"handed the buffer to {plan.names[index]}", site)
                    headline = f"rank {rank} gave one buffer to two calls that nothing orders"
                    remedy = "Call wait() on the first before making the second."
                    self._link.report(
                        Finding("in-flight", headline, [claim.what, handed], [remedy])
                    )

    def take(
        self, pending: Pending, parts: list[Part], data: list[Piece], wait: Wait
    ) -> list[Sequence[Tensor]]:
        """Claim the buffers, and return where each operation's result is to go."""
        plan, ownership = pending.plan, self._ownership
        claims: list[Claim] = []
        results: list[Tensor] = []
        targets: list[Sequence[Tensor]] = []
        for index, (inputs, outputs) in enumerate(parts):
            tensors = (*inputs, *outputs)
            if claims and plan.is_p2p and any(ownership.conflicts(t, True) for t in tensors):
                if _torch.inside_pipelining_warm_up():  # Its messages share one dummy buffer.
                    targets.append(outputs)
                    continue
                self.check_free(pending, index, parts[index], wait)
            what = plan.started[index]
            results += outputs or inputs
            with _torch.no_dispatch():
                targets.append([t if t.is_sparse else t.detach() for t in outputs])
                sources = [] if inputs is outputs else [t.detach() for t in inputs]
            for target in targets[-1]:
                if not target.is_sparse and target.numel():
                    claims.append(ownership.claim(target, True, pending, what))
            for source in sources:
                if source.is_sparse or not source.numel():
                    continue
                if plan.requests[index].kind == "all_gather":
                    # Gathering in place leaves this rank's own share as it is.
                    for around in ownership.conflicts(source, writes=False):
                        self._staging.copy_in([source], [data[index]])
                        around.note_contents()
                claims.append(ownership.claim(source, False, pending, what))
        pending.claims, pending.results = claims, results
        return targets

    def give_back(self, pending: Pending, site: Site | None) -> None:
        __tracebackhide__ = True
        for claim in pending.claims:
            if finding := self._ownership.misused(claim, site):
                self._link.report(finding)
            self._ownership.release(claim, site)
