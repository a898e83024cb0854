"""Let a small blocking collective that repeats an earlier one skip the matcher.

A training loop makes the same calls again and again. If all ranks of a group arrive with nothing
else pending, each with the plan that it had at an earlier meeting, then that meeting's checks
still hold and only the data is new. In any other case the held posts go to the matcher after all.
"""

from collections.abc import Callable

from hyper_parallel.testing.fake.hub.matcher import Group, Meeting, Op
from hyper_parallel.testing.fake.request import Piece, Request


class Plan:
    """What a rank has said that it asks for. `precedent` is its last match, if that may repeat."""

    __slots__ = ("batched", "group", "precedent", "requests")

    def __init__(self, group: Group, batched: bool, requests: list[Request]) -> None:
        self.group, self.batched, self.requests = group, batched, requests
        self.precedent: Op | None = None


class Replays:
    def __init__(self, post: Callable[[int, int, Plan, bool, list[Piece]], None]) -> None:
        self._post = post
        self.held: dict[Group, list[tuple[Plan, Op]]] = {}

    def hold(self, plan: Plan, op: Op, number: int, data: Piece) -> Meeting | None:
        """Take a post that reuses `op`. Return its meeting if that is now complete."""
        group, meeting = plan.group, op.meeting
        op.data, op.entry.number = data, number
        held = self.held.setdefault(group, [])
        held.append((plan, op))
        if held[0][1].meeting is not meeting:
            self.release(group)
        elif len(held) == meeting.needs:
            del self.held[group]
            meeting.index = group.posted[op.rank] + 1
            group.posted = dict.fromkeys(group.ranks, meeting.index)
            group.last_agreed = meeting
            return meeting
        return None

    def release(self, group: Group) -> None:
        for plan, op in self.held.pop(group):
            self._post(op.rank, op.entry.number, plan, True, [op.data])

    def release_all(self) -> None:
        for group in list(self.held):
            self.release(group)
