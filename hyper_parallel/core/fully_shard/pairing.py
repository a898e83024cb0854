"""A check that the ranks of a group mean the same unit by each collective.

Note [Comparing notes]
Two units of one size make collectives that no backend can tell apart, so ranks that run different
ones would mix their weights or gradients silently. Each rank therefore notes what it gathers and
reduces on a group, and once a pass offers a digest of that to the group's store. The first offer
stands, and a rank with another raises. No rank waits for a peer, and the collectives carry nothing
extra.

No one label is sure to be the same for a unit on all ranks: one rank may call the model through a
wrapper, or make a model of its own. So there are two digests, one by the units' names and first
use, and one by the order in which they were made. Only a mix-up changes both.

Note [Stores outlive groups]
Under `torchrun`, a group that is made again finds its predecessor's keys. So each rank posts a
random word for this life of the group, and an offer that bears another is replaced.
"""

import collections
import contextlib
import hashlib
import itertools
import uuid
import weakref
from typing import NamedTuple

import torch.distributed as dist

from hyper_parallel.core import _torch
from hyper_parallel.core.fully_shard.mesh import DataParallelMesh

_KEYS_KEPT = 64  # A rank's host can be a few passes behind another's.
_NAMES_SHOWN = 12

# What tells a unit from another model's of the same name: the number of its first collective on the
# group, and, as replicas do not meet in forward, how many forwards had by then followed its own.
_Identity = tuple[int, int]


class _Call(NamedTuple):
    verb: str
    name: str
    identity: _Identity
    serial: int  # How many units were made on the group before this one.


class _Offer(NamedTuple):
    rank: str
    life: str  # See Note [Stores outlive groups].
    by_use: str
    by_making: str

    def contradicts(self, other: "_Offer") -> bool:
        return self.by_use != other.by_use and self.by_making != other.by_making


class _Notes:
    """What this rank has done on one group since it last compared."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.count = self.forwards = 0
        self.serials = itertools.count()
        self.calls: list[_Call] = []
        self.gathered_in_forward: set[_Identity] = set()
        self._own_keys: collections.deque[str] = collections.deque()
        self._rank, self._life = str(dist.get_rank()), uuid.uuid4().hex
        # Torch's fake backend, as in "cpu:fake" too, has no peers and may have no real store.
        is_alone = dist.get_backend(group).rpartition(":")[2] == "fake"
        self._store = None if is_alone else group.get_group_store()
        if self._store is not None:
            with contextlib.suppress(dist.DistError):
                self._store.set(f"fully_shard/{self._rank}", self._life)

    def compare(self) -> None:
        calls, self.calls, self.gathered_in_forward = self.calls, [], set()
        if self._store is None:
            return
        by_use = _digest([(call.verb, call.name, call.identity) for call in calls])
        by_making = _digest([(call.verb, call.serial) for call in calls])
        mine = _Offer(self._rank, self._life, by_use, by_making)
        try:
            first = self._offer(self._store, f"fully_shard/{self.count}/{len(calls)}", mine)
        except dist.DistError:  # The rank that hosted the store has finished.
            self._store = None
            return
        if first.contradicts(mine):
            raise RuntimeError(
                f"ranks {first.rank} and {mine.rank} would mix up the parameters or gradients of "
                f"different units. Rank {mine.rank} {_describe(calls)}, and rank {first.rank} did "
                "otherwise. All ranks must call the same units in the same order: put a branch "
                "that only some take inside a larger unit. If the ranks' losses use different "
                "units, call those from one module's forward"
            )

    def _offer(self, store: dist.Store, key: str, mine: _Offer) -> _Offer:
        """The offer that stands."""

        def replace(expected: str) -> _Offer:
            return _Offer(*store.compare_set(key, expected, " ".join(mine)).decode().split())

        first = replace("")
        if (
            first.contradicts(mine)
            and store.get(f"fully_shard/{first.rank}").decode() != first.life
        ):
            first = replace(" ".join(first))
        if first == mine:
            self._own_keys.append(key)
            if len(self._own_keys) > _KEYS_KEPT:
                store.delete_key(self._own_keys.popleft())
        return first


_notes: weakref.WeakKeyDictionary[dist.ProcessGroup, _Notes] = weakref.WeakKeyDictionary()


class Pairing:
    """One unit's part in the check."""

    def __init__(self, mesh: DataParallelMesh) -> None:
        self.name: str | None = None  # Within the outermost module that called it.
        groups = [axis.group for axis in (mesh.shard, mesh.replicate) if axis]
        _notes.update({group: _Notes(group) for group in groups if group not in _notes})
        self._notes = {group: _notes[group] for group in groups}
        self._serials = {group: next(notes.serials) for group, notes in self._notes.items()}
        self._identities: dict[dist.ProcessGroup, _Identity] = {}
        self._replicas = self._notes[mesh.replicate.group] if mesh.replicate else None
        self._last_forward = 0

    def before_forward(self) -> None:
        if self._replicas is not None:
            self._last_forward = self._replicas.forwards = self._replicas.forwards + 1

    def before_gather(self, group: dist.ProcessGroup) -> None:
        notes, identity = self._note(group, "gathered")
        if _torch.current_backward_id() < 0:
            if identity in notes.gathered_in_forward:  # Another pass has begun.
                notes.compare()
            notes.gathered_in_forward.add(identity)

    def before_reduction(self, group: dist.ProcessGroup) -> None:
        self._note(group, "reduced")

    def compare(self) -> None:
        for notes in self._notes.values():
            if notes.calls:
                notes.compare()

    def _note(self, group: dist.ProcessGroup, verb: str) -> tuple[_Notes, _Identity]:
        notes = self._notes[group]
        identity = self._identities.get(group)
        if identity is None:
            age = notes.forwards - self._last_forward if notes is self._replicas else 0
            identity = self._identities[group] = notes.count, age
        notes.count += 1
        notes.calls.append(_Call(verb, self.name or "", identity, self._serials[group]))
        return notes, identity


def _digest(calls: list) -> str:
    return hashlib.sha256(repr(calls).encode()).hexdigest()[:16]


def _describe(calls: list[_Call]) -> str:
    models = {call.identity: None for call in calls if not call.name}
    numbers = {identity: number for number, identity in enumerate(models, 1)}
    done: dict[str, dict[str, None]] = {}
    for verb, name, identity, _ in calls:
        done.setdefault(verb, {})[repr(name) if name else f"model {numbers[identity]}"] = None
    return " and ".join(
        f"{verb} {', '.join(list(names)[:_NAMES_SHOWN])}{', ...' * (len(names) > _NAMES_SHOWN)}"
        for verb, names in done.items()
    )
