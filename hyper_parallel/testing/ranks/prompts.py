"""Give the terminal to one rank's debugger at a time."""

from collections import deque
from collections.abc import Callable, Container


class Prompts:
    def __init__(self, answer: Callable[[int, bool], None]) -> None:
        self._answer = answer
        self._holder: int | None = None
        self._queue: deque[int] = deque()
        self._post_mortem_given = False
        self.used = False

    def ask(self, rank: int, post_mortem: bool) -> None:
        """Only the first rank to fail gets a post-mortem."""
        self.used = True
        if post_mortem and self._post_mortem_given:
            self._answer(rank, False)
        elif rank == self._holder:
            self._answer(rank, True)
        else:
            self._queue.append(rank)
        self._post_mortem_given |= post_mortem

    def leave(self, rank: int) -> None:
        if rank == self._holder:
            self._holder = None

    def pass_on(self, *away: Container[int]) -> bool:
        """Take the terminal from a rank that is `away`. Return whether one has it now."""
        if any(self._holder in ranks for ranks in away):
            self._holder = None
        if self._holder is None and self._queue:
            self._holder = self._queue.popleft()
            self._answer(self._holder, True)
        return self._holder is not None
