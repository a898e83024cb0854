"""Process groups: this rank's place in one, and the cache of those that this package made."""

from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from hyper_parallel.core import _torch


def _after_pruning(method: Callable[..., Any]) -> Any:
    def read(cache: dict[str, dist.ProcessGroup], *args: Any) -> Any:
        for key, group in list(dict.items(cache)):
            if group not in _torch.live_groups():
                dict.__delitem__(cache, key)
        return method(cache, *args)

    return read


class _LiveGroups(dict[str, dist.ProcessGroup]):
    """torch tells nobody when a group is destroyed, so every read first drops the dead ones."""


_READS = "__contains__ __eq__ __getitem__ __iter__ __len__ __ne__ __repr__"
for _name in f"{_READS} get items keys pop setdefault values".split():
    setattr(_LiveGroups, _name, _after_pruning(getattr(dict, _name)))


EXISTING_COMM_GROUPS: dict[str, dist.ProcessGroup] = _LiveGroups()


def get_or_create_group(ranks: Iterable[int]) -> dist.ProcessGroup:
    """The group of these global ranks. Its members call this together; other ranks need not."""
    members = sorted(ranks)
    key = str(tuple(members))
    if key not in EXISTING_COMM_GROUPS:
        EXISTING_COMM_GROUPS[key] = dist.new_group(members, use_local_synchronization=True)
    return EXISTING_COMM_GROUPS[key]


def get_group_local_rank(group: dist.ProcessGroup | None = None) -> int:
    """This rank's index in `group`; 0 before `init_process_group`."""
    return dist.get_rank(group) if dist.is_initialized() else 0
