"""Guard the buffers that asynchronous calls own, until they are waited for."""

from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from hyper_parallel.testing import _torch
from hyper_parallel.testing.fake.rank import buffers
from hyper_parallel.testing.fake.rank.forensics import scenes
from hyper_parallel.testing.fake.rank.poison import is_poisoned, poison, still_poison
from hyper_parallel.testing.findings import Evidence, Finding
from hyper_parallel.testing.source import Site

_KEPT_WHOLE = 2**16
_WORDS_PER_SUM = 512
EXACT_LINE_HINT = "Run with sanitize for the exact line."


def _fingerprint(tensor: Tensor) -> bytes:
    """A small tensor's bytes, or a sum for each page of a large one."""
    memory = buffers.read(tensor)
    if len(memory) <= _KEPT_WHOLE:
        return bytes(memory)
    pages = len(memory) // (8 * _WORDS_PER_SUM)
    words = numpy.frombuffer(memory, numpy.uint64, pages * _WORDS_PER_SUM)
    return words.reshape(pages, -1).sum(axis=1).tobytes() + bytes(memory[words.nbytes :])


def _span(tensor: Tensor) -> range:
    """The tensor's addresses; none if it has gaps, in which another tensor may lie."""
    if not tensor.is_contiguous() and buffers.dense_order(tensor) is None:
        return range(0)
    start = tensor.data_ptr()
    return range(start, start + tensor.nbytes)


class Claim:
    """One buffer of one call. `tensor` is an alias, which keeps the storage and its geometry."""

    __slots__ = ("before", "owner", "span", "storage", "tensor", "version", "what", "writes")

    def __init__(self, tensor: Tensor, writes: bool, owner: Any, what: Evidence) -> None:
        self.tensor, self.writes, self.owner, self.what = tensor, writes, owner, what
        storage = tensor.untyped_storage()
        self.storage = storage.data_ptr(), storage.nbytes()
        self.span = _span(tensor)
        # Views share a version, so it speaks for this buffer only if that is the whole storage.
        whole = len(self.span) == self.storage[1] and not tensor.is_inference()
        self.version = _torch.version(tensor) if whole else None
        self.before: bytes | None = None  # Nothing but poison.
        if writes:
            poison(tensor)
        else:
            self.note_contents()

    def note_contents(self) -> None:
        self.before = _fingerprint(self.tensor)

    def misuse(self) -> str | None:
        tensor = self.tensor
        storage = tensor.untyped_storage()
        if (storage.data_ptr(), storage.nbytes()) != self.storage:
            return "freed or resized"
        if self.version is not None and self.version != _torch.version(tensor):
            return "changed"
        same = still_poison(tensor) if self.before is None else self.before == _fingerprint(tensor)
        return None if same else "changed"


class Ownership:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.claims: dict[int, dict[Claim, None]] = {}
        # The calls that have poisoned a buffer, the latest last, and where each was waited for.
        self._poisoned: dict[Evidence, Site | None] = {}

    def claim(self, tensor: Tensor, writes: bool, owner: Any, what: Evidence) -> Claim:
        claim = Claim(tensor, writes, owner, what)
        self.claims.setdefault(claim.storage[0], {})[claim] = None
        if writes:
            self._poisoned.pop(what, None)
            self._poisoned[what] = None
        return claim

    def release(self, claim: Claim, waited: Site | None) -> None:
        if claim.writes:
            self._poisoned[claim.what] = waited
        siblings = self.claims[claim.storage[0]]
        del siblings[claim]
        if not siblings:
            del self.claims[claim.storage[0]]

    def conflicts(self, tensor: Tensor, writes: bool) -> list[Claim]:
        """The claims that forbid this use of `tensor`."""
        claims = None if tensor.is_sparse else self.claims.get(tensor.untyped_storage().data_ptr())
        if not claims:
            return []
        span = _span(tensor)
        return [
            claim
            for claim in claims
            if (writes or claim.writes)
            and max(span.start, claim.span.start) < min(span.stop, claim.span.stop)
        ]

    def misused(self, claim: Claim, noticed: Site | None) -> Finding | None:
        misuse = claim.misuse()
        if misuse is None:
            return None
        when = "and waited for it only at" if noticed else "and had not waited for it"
        return Finding(
            "in-flight",
            f"rank {self.rank} {misuse} a buffer that an asynchronous call still owned",
            [claim.what, Evidence(self.rank, f"{misuse} the buffer, {when}", noticed)],
            [f"Call wait() first. {EXACT_LINE_HINT}"],
        )

    def behind(self, error: BaseException) -> Finding | None:
        """The missing wait that explains a rank's exception, if there is one."""
        for claim in self._all():
            if finding := self.misused(claim, None):
                return finding
        if not self._poisoned:
            return None
        for depth, scene in enumerate(scenes(error)):
            # An outer frame may only have passed a buffer on.
            surely_read = not depth and scene.statement is not None
            values = [v for v in scene.values() if surely_read or not self._claims_on(v)]
            for claim in (claim for value in values for claim in self._claims_on(value)):
                return self._read_early([claim.what], "used the buffer at", scene.site, error)
            for what, waited in reversed(self._poisoned.items()):
                if what.site and (read := scene.early_read(what.site, waited)):
                    return self._read_early([what], "read the buffer at", read, error)
            if any(map(is_poisoned, values)):
                suspects = [claim.what for claim in self._all() if claim.writes]
                suspects = suspects or list(self._poisoned)[-3:]
                action = "failed on a value read too early"
                return self._read_early(suspects, action, scene.site, error)
        return None

    def _claims_on(self, value: Any) -> list[Claim]:
        plain = type(value) in (Tensor, torch.nn.Parameter)
        return self.conflicts(value, writes=False) if plain else []

    def _all(self) -> Iterator[Claim]:
        return (claim for claims in self.claims.values() for claim in claims)

    def _read_early(
        self, calls: list[Evidence], action: str, site: Site, error: BaseException
    ) -> Finding:
        return Finding(
            "in-flight",
            f"rank {self.rank} read a result before waiting for it",
            [*calls, Evidence(self.rank, action, site)],
            [
                f"Until wait() the buffer holds poison, hence the {type(error).__name__}. "
                f"{EXACT_LINE_HINT}"
            ],
        )
