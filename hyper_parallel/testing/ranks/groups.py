"""The life of process groups in a warm rank.

No group is destroyed between tests, so a mesh that a cache or a global still holds never reaches
a dead or wrong one. Instead a group is named for its members and arguments, and a later test that
asks for the same group gets the same one. That bounds their number, and keeps torch's caches warm.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from hyper_parallel.testing import _c10d
from hyper_parallel.testing.fake.hub.agreement import Creation
from hyper_parallel.testing.fake.rank.backend import BACKEND_NAME, FakeBackend
from hyper_parallel.testing.fake.rank.plans import FakeGroup
from hyper_parallel.testing.fake.rules import RULES
from hyper_parallel.testing.findings import spans
from hyper_parallel.testing.ranks.launch import Seat
from hyper_parallel.testing.ranks.link import Link
from hyper_parallel.testing.source import user_site

# Past this many groups the process is replaced. Real ones hold sockets and device memory.
_MOST_GROUPS = {"fake": 1024, "real": 64}
# Holding on to a forked parent's groups keeps their destructors from joining its threads.
_inherited: list[dist.ProcessGroup] = []


class Groups:
    def __init__(self, seat: Seat, link: Link, fake: FakeBackend | None) -> None:
        self._seat, self._link, self._fake = seat, link, fake
        self._by_name: dict[str, tuple[dist.ProcessGroup, dist.Store]] = {}
        self._defaults_made = self._creations = 0
        self._default_backend = BACKEND_NAME
        # How often each group has been asked for: by this test, and by fixtures that outlive it.
        self._asked: Counter[Any] = Counter()
        self._reserved: Counter[Any] = Counter()
        self._last_given: dict[Any, int] = {}
        if dist.is_initialized():
            _inherited.extend(_c10d.live_groups())
            dist.destroy_process_group()
        _c10d.forget_meshes()
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = dist.FileStore(str(seat.directory / "store"), -1)
        _c10d.replace_rendezvous(store, seat.rank, seat.size)
        _c10d.wrap_group_creation(self._create)

    @property
    def reusable(self) -> bool:
        """False once a test has destroyed a group, which it may not have done on every rank."""
        most = _MOST_GROUPS["fake" if self._fake else "real"]
        return self._creations == len(_c10d.live_groups()) <= most

    def begin(self) -> None:
        self._asked = self._reserved.copy()
        if not dist.is_initialized():
            dist.init_process_group(BACKEND_NAME if self._fake else self._seat.options.backend)
            self.reserve()

    def reserve(self) -> None:
        """Give the groups made so far to no later test, since a fixture goes on using them."""
        self._reserved = self._asked.copy()

    def _create(self, original: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        backend, members = str(arguments["backend"]), tuple(arguments["global_ranks_in_group"])
        if backend == "fake":  # torch's own, which moves no data.
            return original(**arguments)
        if not members:
            self._begin_default(arguments["group_rank"], arguments["group_size"])
            self._default_backend = backend
        # torch counts the groups that all ranks make, and hashes those that only members do.
        if (
            self._fake
            and arguments["group_name"].isdigit()
            and (members or backend != BACKEND_NAME)
        ):
            named = None if backend == self._default_backend else backend
            self._link.tell("created", Creation(members, named, user_site()))
        if members:
            details = (arguments.get(name) for name in ("group_desc", "timeout", "pg_tag"))
            arguments["group_name"] = self._name((members, backend, *details))
        name = arguments["group_name"]
        made = self._by_name.get(name)
        if made is None or made[0] not in _c10d.live_groups():
            arguments["store"] = dist.PrefixStore(str(self._defaults_made), arguments["store"])
            if self._fake:
                arguments |= {"backend": dist.Backend(BACKEND_NAME), "device_id": None}
            made = original(**arguments)
            if not isinstance(made[0], dist.ProcessGroup):
                return made
            self._by_name[name] = made
            self._creations += 1
        if self._fake:
            self._fake.groups[made[0]] = self._describe(made[0], name, members, backend)
        return made

    def _name(self, meaning: tuple[Any, ...]) -> str:
        turn = self._asked[meaning]
        self._asked[meaning] += 1
        # Of two equal meshes on different groups, ranks must not find different ones cached.
        if self._last_given.setdefault(meaning, turn) != turn:
            self._last_given[meaning] = turn
            _c10d.forget_meshes()
        return hashlib.blake2b(repr((meaning, turn)).encode(), digest_size=8).hexdigest()

    def _describe(
        self, group: dist.ProcessGroup, name: str, members: tuple[int, ...], backend: str
    ) -> FakeGroup:
        ranks = members or tuple(range(self._seat.size))
        self._asked[ranks] += 1
        label = f"[{spans(ranks)}]"
        if self._asked[ranks] > 1:
            label += f" (group {self._asked[ranks]})"
        target = self._seat.options.target
        if backend == "gloo":
            _c10d.show_backend_as(group, backend)
            # Beside another default backend it is a side channel, which stays gloo on a cluster.
            target = target if self._default_backend == backend else backend
        return FakeGroup(f"{self._defaults_made}/{name}", ranks, RULES[target], label)

    def _begin_default(self, rank: int, size: int) -> None:
        seat = self._seat
        if (rank, size) != (seat.rank, seat.size):
            raise ValueError(
                f"init_process_group was given rank {rank} of {size}, but this process is rank "
                f"{seat.rank} of {seat.size}"
            )
        self._defaults_made += 1
        self._asked.clear()
