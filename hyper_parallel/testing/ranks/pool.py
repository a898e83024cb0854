"""The processes of one world."""

import contextlib
import os
import resource
import select
import signal
import socket
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

from hyper_parallel.testing.fake.arena import Arena
from hyper_parallel.testing.options import Options
from hyper_parallel.testing.ranks.channel import Channel
from hyper_parallel.testing.ranks.launch import Launcher, Seat

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_SEND_TIMEOUT = struct.pack("ll", 10, 0)


def _check_room(size: int, rank_bytes: int) -> None:
    available = psutil.virtual_memory().available
    if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdigit():
        available = min(available, int(limit) - psutil.Process().memory_info().rss)
    if size * rank_bytes > available:
        raise MemoryError(
            f"a world of {size} ranks cannot fit in memory: it needs about "
            f"{size * rank_bytes / 2**30:.1f} GiB, and {available / 2**30:.1f} GiB is available"
        )
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if size > soft // 2:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class Pool:
    def __init__(self, launcher: Launcher, size: int, options: Options, directory: Path) -> None:
        _check_room(size, launcher.rank_bytes)
        self.size = size
        self.seats: list[Seat] = []
        self.pids: dict[int, int] = {}
        self._launcher = launcher
        self._channels: list[Channel] = []
        self._rank_at: dict[int, int] = {}
        self._descendants: list[psutil.Process] = []
        self._poll = select.poll()
        self.arena = Arena.create(size)
        directory.mkdir(parents=True, exist_ok=True)
        try:
            for rank in range(size):
                ours, theirs = socket.socketpair()
                ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
                self._channels.append(Channel(ours))
                self._rank_at[ours.fileno()] = rank
                self._poll.register(ours, select.POLLIN)
                with theirs:
                    descriptors = (theirs.fileno(), self.arena.descriptor)
                    self.seats.append(Seat(rank, size, options, directory, descriptors))
                    self.pids[rank] = launcher.start(self.seats[rank])
        except BaseException:
            self.close()
            raise

    def send(self, rank: int, message: Any) -> None:
        try:  # noqa: SIM105  (contextlib.suppress would slow every collective.)
            self._channels[rank].send(message)
        except OSError:
            pass  # A rank that is gone shows as such in `receive`.

    def receive(self, seconds: float) -> Iterator[tuple[int, Any]]:
        """Each message that has come, with its rank. `("death",)` stands for a rank's end."""
        for descriptor, _ in self._poll.poll(seconds * 1000):
            rank = self._rank_at[descriptor]
            try:
                messages = self._channels[rank].read()
            except EOFError:
                self._poll.unregister(descriptor)
                messages = [("death",)]
            for message in messages:
                yield rank, message

    def signal(self, rank: int, number: int) -> None:
        if rank in self.pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pids[rank], number)

    def reap(self, rank: int) -> int:
        self.signal(rank, signal.SIGKILL)
        return self._launcher.wait(self.pids.pop(rank))

    def note_descendants(self) -> None:
        """Find what the ranks have started, so that `close` ends that too."""
        children = defaultdict(list)
        for process in psutil.process_iter(["ppid"]):
            children[process.info["ppid"]].append(process)
        parents: Iterable[int] = self.pids.values()
        while found := [child for pid in parents for child in children[pid]]:
            self._descendants += found
            parents = [child.pid for child in found]

    def close(self) -> None:
        for rank in self.pids:
            self.signal(rank, signal.SIGKILL)
        for process in self._descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for rank in list(self.pids):
            with contextlib.suppress(OSError):
                self.reap(rank)
        for channel in self._channels:
            channel.socket.close()
        self.arena.close()
