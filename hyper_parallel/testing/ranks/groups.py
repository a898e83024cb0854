"""The life of process groups in a warm rank.

The default group lasts as long as the process. Any other is destroyed after the test that made
it, unless a fixture of wider scope made it, and the next test's groups get the same names.
"""

import os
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

# Holding on to a forked parent's groups keeps their destructors from joining its threads.
_inherited: list[dist.ProcessGroup] = []


class Groups:
    def __init__(self, seat: Seat, link: Link, fake: FakeBackend | None) -> None:
        self._seat, self._link, self._fake = seat, link, fake
        self._kept: set[dist.ProcessGroup] = set()
        self._kept_count = 0
        self._default: dist.ProcessGroup | None = None
        self._defaults_made = self._tests_begun = 0
        self._meanings: dict[str, Any] = {}
        self._made: list[Any] = []
        if dist.is_initialized():
            _inherited.extend(_c10d.live_groups())
            dist.destroy_process_group()
        _c10d.forget_meshes()
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = dist.FileStore(str(seat.directory / "store"), -1)
        _c10d.replace_rendezvous(store, seat.rank, seat.size)
        _c10d.wrap_group_creation(self._create)

    @property
    def intact(self) -> bool:
        """Whether the default group is still the one that this process began with."""
        return dist.group.WORLD is self._default

    def begin(self) -> None:
        """Give a test the default group, and nothing that earlier tests made for themselves."""
        self._tests_begun += 1
        if self._default is None:
            dist.init_process_group(BACKEND_NAME if self._fake else self._seat.options.backend)
            self._default = dist.group.WORLD
            self.keep(set())
            return
        for group in _c10d.live_groups():
            if group not in self._kept:
                dist.destroy_process_group(group)
        _c10d.set_group_count(self._kept_count)
        # Of two equal meshes, a cache may hold the one whose names the next test does not make.
        if len(set(self._made)) < len(self._made):
            self._forget()
        self._made.clear()

    def keep(self, before: set[dist.ProcessGroup]) -> None:
        """Let the groups made since `before` outlive this test."""
        self._kept |= set(_c10d.live_groups()) - before
        self._kept_count = _c10d.group_count()

    def _forget(self) -> None:
        self._meanings.clear()
        _c10d.forget_meshes()

    def _create(self, original: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        seat, name, asked = self._seat, arguments["group_name"], str(arguments["backend"])
        members = tuple(arguments["global_ranks_in_group"])
        if not members:
            if asked == "fake":  # torch's own, which moves no data.
                return original(**arguments)
            self._check_default(arguments["group_rank"], arguments["group_size"])
            self._defaults_made += 1
        # torch's caches hold meshes, which find their groups by name. They stay warm for as long
        # as each name means what it meant in earlier tests.
        meaning = (members, asked, arguments.get("group_desc"))
        self._made.append(meaning)
        if self._meanings.setdefault(name, meaning) != meaning:
            self._forget()
            self._meanings[name] = meaning
        prefix = f"{self._tests_begun}.{self._defaults_made}"
        arguments["store"] = dist.PrefixStore(prefix, arguments["store"])
        if self._fake is None or asked == "fake":
            return original(**arguments)
        if members and name.isdigit():  # Other names are for groups that only members make.
            backend = None if asked == BACKEND_NAME else asked
            self._link.tell("created", Creation(members, backend, user_site()))
        arguments |= {"backend": dist.Backend(BACKEND_NAME), "device_id": None}
        group, store = original(**arguments)
        if isinstance(group, dist.ProcessGroup):
            side_channel = bool(members) and asked == "gloo"
            rules = RULES["gloo" if side_channel else seat.options.target]
            ranks = members or tuple(range(seat.size))
            # Ranks that disagree on how a group was made must not meet in it.
            key = f"{name}/{prefix}/{hash(ranks):x}"
            label = f"[{spans(ranks)}]"
            if any(other.ranks == ranks for other in self._fake.groups.values()):
                label += f" (group {name[:6]})"
            self._fake.groups[group] = FakeGroup(key, ranks, rules, label)
            if side_channel:
                _c10d.show_backend_as(group, asked)
        return group, store

    def _check_default(self, rank: int, size: int) -> None:
        seat = self._seat
        if (rank, size) != (seat.rank, seat.size):
            raise ValueError(
                f"init_process_group was given rank {rank} of {size}, but this process is rank "
                f"{seat.rank} of {seat.size}"
            )
