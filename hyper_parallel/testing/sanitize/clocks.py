"""Vector clocks: which queued work is certain to be done before which."""

from types import CodeType
from typing import NamedTuple

from hyper_parallel.testing.source import Site

Moment = dict["Timeline", int]


class Timeline:
    """Work that runs in order: a stream, a communicator's queue, or the host.

    `finished` is the last step that the host knows to be done. Whatever the host launches from then
    on comes after it, on any timeline.
    """

    __slots__ = ("awaited", "created", "finished", "name", "now", "seen", "waiter")

    def __init__(self, name: str, created: Site | None = None) -> None:
        self.name = name
        self.created = created
        self.now = 0
        self.finished = 0
        self.seen: Moment = {}
        # Only for a communicator: the last of its steps that a stream waited for, and that stream.
        self.awaited = 0
        self.waiter: Timeline | None = None

    def moment(self) -> Moment:
        """Everything that is done once the work queued here so far is done."""
        moment = {other: tick for other, tick in self.seen.items() if tick > other.finished}
        moment[self] = self.now
        return moment

    def wait(self, moment: Moment) -> None:
        for other, tick in moment.items():
            if tick > self.seen.get(other, 0):
                self.seen[other] = tick

    def follows(self, step: "Step") -> bool:
        """Whether the next thing queued here is certain to run after `step`."""
        other, tick = step[0], step[1]
        return other is self or tick <= other.finished or tick <= self.seen.get(other, 0)


def finish(moment: Moment) -> None:
    """The host has waited for `moment`."""
    for timeline, tick in moment.items():
        timeline.finished = max(timeline.finished, tick)


class Step(NamedTuple):
    """One operation. `caller` and `caller_line` are the code that called it, the user's or not."""

    timeline: Timeline
    tick: int
    name: str
    site: Site
    caller: CodeType | None = None
    caller_line: int = 0
    communicates: bool = False

    @property
    def in_flight(self) -> bool:
        return self.communicates and self.tick > max(self.timeline.awaited, self.timeline.finished)
