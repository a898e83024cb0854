"""A check that the ranks of a group mean the same unit by each collective.

Note [Comparing notes]
Two units of one size make collectives that no backend can tell apart, so ranks that run different
ones would mix their weights or gradients silently. Each rank therefore notes what it gathers and
reduces on a group, and once a pass offers a digest of that to the group's store. The first offer
stands, and a rank with another raises. No rank waits for a peer, and the collectives carry nothing
extra.
"""

import collections
import hashlib
import weakref

import torch.distributed as dist

from hyper_parallel.core import _torch
from hyper_parallel.core.fully_shard.mesh import DataParallelMesh

_KEYS_KEPT = 64  # A rank's host can be a few passes behind another's.
_NAMES_SHOWN = 12

# What tells a unit from another model's of the same name: the number of its first collective on the
# group, and, as replicas do not meet in forward, how many forwards had by then followed its own.
_Identity = tuple[int, int]


class _Notes:
    """What this rank has done on one group since it last compared."""

    def __init__(self) -> None:
        self.count = self.forwards = 0
        self.calls: list[tuple[str, str, _Identity]] = []
        self.gathered_in_forward: set[_Identity] = set()
        self._own_keys: collections.deque[str] = collections.deque()

    def compare(self, group: dist.ProcessGroup) -> None:
        calls, self.calls, self.gathered_in_forward = self.calls, [], set()
        store = group.get_group_store()
        if store is None or dist.get_backend(group) == "fake":  # Torch's, which has no peers.
            return
        key = f"fully_shard/{self.count}/{len(calls)}"
        rank, digest = str(dist.get_rank()), hashlib.sha256(repr(calls).encode()).hexdigest()[:16]
        try:
            first_rank, first_digest = self._offer(store, key, f"{rank} {digest}").split()
        except dist.DistError:  # The rank that hosted the store has finished.
            return
        if first_digest != digest:
            raise RuntimeError(
                f"ranks {first_rank} and {rank} would mix up the parameters or gradients of "
                f"different units. Rank {rank} {_describe(calls)}, and rank {first_rank} did "
                "otherwise. All ranks must call the same units in the same order: put a branch "
                "that only some take inside a larger unit. If the ranks' losses use different "
                "units, call those from one module's forward"
            )

    def _offer(self, store: dist.Store, key: str, value: str) -> str:
        """The value that stands."""
        first = store.compare_set(key, "", value).decode()
        if first == value:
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
        self._notes = {group: _notes.setdefault(group, _Notes()) for group in groups}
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
                notes.compare(group)
            notes.gathered_in_forward.add(identity)

    def before_reduction(self, group: dist.ProcessGroup) -> None:
        self._note(group, "reduced")

    def compare(self) -> None:
        for group, notes in self._notes.items():
            if notes.calls:
                notes.compare(group)

    def _note(self, group: dist.ProcessGroup, verb: str) -> tuple[_Notes, _Identity]:
        notes = self._notes[group]
        identity = self._identities.get(group)
        if identity is None:
            age = notes.forwards - self._last_forward if notes is self._replicas else 0
            identity = self._identities[group] = notes.count, age
        notes.count += 1
        notes.calls.append((verb, self.name or "", identity))
        return notes, identity


def _describe(calls: list[tuple[str, str, _Identity]]) -> str:
    models = {identity: None for _, name, identity in calls if not name}
    numbers = {identity: number for number, identity in enumerate(models, 1)}
    done: dict[str, dict[str, None]] = {}
    for verb, name, identity in calls:
        done.setdefault(verb, {})[repr(name) if name else f"model {numbers[identity]}"] = None
    return " and ".join(
        f"{verb} {', '.join(list(names)[:_NAMES_SHOWN])}{', ...' * (len(names) > _NAMES_SHOWN)}"
        for verb, names in done.items()
    )
