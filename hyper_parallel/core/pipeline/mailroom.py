"""All the packets of one rank's program, whether or not they leave the rank."""

from collections import deque
from collections.abc import Mapping

from hyper_parallel.core.pipeline.actions import Message
from hyper_parallel.core.pipeline.channel import Receiver, Sender
from hyper_parallel.core.pipeline.packet import Packet, Refusal
from hyper_parallel.core.pipeline.port import Port
from hyper_parallel.core.pipeline.program import Move, Program, Transfer, posting_order


class Mailroom:
    """It lasts from step to step, and with it what its channels remember."""

    def __init__(self, program: Program, home: Mapping[int, int], port: Port) -> None:
        self.program, self.home, self.port = program, home, port
        self._order = posting_order(program)
        self._senders: dict[tuple[int, int], Sender] = {}
        self._receivers: dict[tuple[int, int], Receiver] = {}
        for move, (source, target, _) in self._order:
            if move is Move.RECEIVE:
                self._receivers[source, target] = Receiver(port, home[source])
            else:
                what = f"the {'outputs' if target > source else 'input gradients'} of stage"
                self._senders[source, target] = Sender(port, home[target], f"{what} {source}")

    def begin_step(self, breaks: set[int]) -> None:
        """`breaks` are the microbatches at which this rank's own inputs change shape."""
        self._breaks = set(breaks)
        self._link_breaks: dict[tuple[int, int], list[int]] = {}
        self._unposted = deque(self._order)
        self._is_ahead = False
        self._paired: Message | None = None
        self._overdue: Message | None = None
        self._ready: dict[Message, Packet | Refusal] = {}
        for channel in (*self._senders.values(), *self._receivers.values()):
            channel.begin_step()

    def put(self, message: Message, packet: Packet | Refusal) -> None:
        self._ready[message] = packet

    def take(self, message: Message) -> Packet | Refusal:
        if message in self._ready:
            return self._ready.pop(message)
        return self._receivers[message[:2]].take(message.microbatch)

    def transfer(self, transfer: Transfer) -> None:
        move, message = transfer
        if move is Move.RETIRE:
            if message == self._paired:
                self._overdue = message  # waiting for it would wait for the early receive too
            else:
                self._senders[message[:2]].retire(message.microbatch)
            return
        if not self._is_ahead:
            self._post_next()
            if move is Move.RECEIVE:
                self.port.flush()  # alone, so that taking it waits for no later message
        # Posting the next receive now overlaps it with compute, and it shares a send's batch.
        # This keeps the order and never blocks, so the verifier's proof still holds.
        self._is_ahead = self._can_prefetch()
        if self._is_ahead:
            self._post_next()
        self.port.flush()
        self._paired = message if self._is_ahead and move is Move.SEND else None
        if overdue := self._overdue:
            self._overdue = None
            self._senders[overdue[:2]].retire(overdue.microbatch)

    def _can_prefetch(self) -> bool:
        if not self._unposted:
            return False
        move, message = self._unposted[0]
        return move is Move.RECEIVE and self._receivers[message[:2]].knows(message.microbatch)

    def _post_next(self) -> None:
        move, message = self._unposted.popleft()
        link = message[:2]
        if move is Move.RECEIVE:
            self._receivers[link].post(message.microbatch)
            self._breaks.update(self._receivers[link].breaks)
            return
        if link not in self._link_breaks:
            self._link_breaks[link] = sorted(self._breaks)
        packet = self._ready.pop(message)
        self._senders[link].send(message.microbatch, packet, self._link_breaks[link])
