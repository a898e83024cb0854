"""A rank's line to the controller, and how the rank is stopped."""

import signal
import threading
from typing import Any, NoReturn

from _pytest.outcomes import OutcomeException

from hyper_parallel.testing.findings import Finding
from hyper_parallel.testing.ranks.channel import Channel

# Real-time signals, since training code often takes SIGUSR1 and SIGUSR2 for itself.
STOP_SIGNAL = signal.SIGRTMIN + 5
STACK_SIGNAL = signal.SIGRTMIN + 6


class Stranded(OutcomeException):
    """Unwinds a rank whose test has failed elsewhere.

    `except Exception` does not catch it, and pytest goes on to tear the other fixtures down.
    """

    def __init__(self) -> None:
        super().__init__("this rank was stopped, as the test has failed", pytrace=False)


class Link:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._sending = threading.Lock()
        self._queued: list[tuple[Any, ...]] = []
        self.stopped = False
        # Whether the user's code is running, which a signal may break off.
        self.interruptible = False
        signal.signal(STOP_SIGNAL, self._stop)

    def queue(self, *message: Any) -> None:
        """Send this with the next message, and save waking the controller for it."""
        with self._sending:
            self._queued.append(message)

    def tell(self, *message: Any) -> None:
        self._send(message)

    def _send(self, message: tuple[Any, ...]) -> None:
        with self._sending:
            if self._queued:
                message, self._queued = ("several", [*self._queued, message]), []
            self._channel.send(message)

    def ask(self, message: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        if not self.stopped:
            self._send(message)
            answer = self._channel.receive()
            if answer != "stop" and not self.stopped:
                return answer
        self.stopped = True
        raise Stranded

    def receive(self) -> Any:
        return self._channel.receive()

    def check_running(self) -> None:
        __tracebackhide__ = True
        if self.stopped:
            raise Stranded

    def note(self, finding: Finding) -> None:
        """Fail the test with `finding`, unless it has failed already."""
        if not self.stopped:
            self.stopped, self.interruptible = True, False
            self.tell("finding", finding)

    def report(self, finding: Finding) -> NoReturn:
        __tracebackhide__ = True
        self.note(finding)
        raise Stranded

    def _stop(self, *_: Any) -> None:
        __tracebackhide__ = True
        self.stopped = True
        if self.interruptible and not self._sending.locked():
            raise Stranded
