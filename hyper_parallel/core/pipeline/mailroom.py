"""All the packets of one rank's program, whether or not they leave the rank.

Note [Batches]
Posting costs as much as a small layer, so a send shares its batch with the receive just before or
after it. Two receives never share one, since taking the first would wait for the second. A receive
whose shapes are known is posted a turn early, to overlap compute. That never blocks, and keeps any
order that matters, so the verifier's proof still holds.
"""

from collections.abc import Mapping
from itertools import pairwise

from hyper_parallel.core.pipeline.actions import Message
from hyper_parallel.core.pipeline.channel import Receiver, Sender
from hyper_parallel.core.pipeline.packet import Result
from hyper_parallel.core.pipeline.port import Port
from hyper_parallel.core.pipeline.program import Move, Program, Transfer, posting_order


class Mailroom:
    """It lasts from step to step, and with it what its channels remember."""

    def __init__(self, program: Program, home: Mapping[int, int], port: Port) -> None:
        self.program, self.home, self.port = program, home, port
        self._order = posting_order(program)
        self._lookahead, self._just_before_send = 1, _receives_just_before_sends(program)
        if self._order and not port.keeps_order:
            # gloo leaves a send to a thread of its own, which may wait long for a core, unless the
            # receive is there first. It has no batches and nothing blocks, so receives pass sends.
            self._lookahead, self._just_before_send = 3, set()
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
        self._done = 0  # how far the program is in `_order`
        self._early: set[Message] = set()
        self._is_batch_full = False
        self._paired: Message | None = None
        self._overdue: Message | None = None
        self._ready: dict[tuple[int, int, int], Result] = {}
        for channel in (*self._senders.values(), *self._receivers.values()):
            channel.begin_step()

    def put(self, source: int, target: int, microbatch: int, packet: Result) -> None:
        self._ready[source, target, microbatch] = packet

    def take(self, source: int, target: int, microbatch: int) -> Result:
        if receiver := self._receivers.get((source, target)):
            return receiver.take(microbatch)
        return self._ready.pop((source, target, microbatch))

    def transfer(self, transfer: Transfer) -> None:
        move, message = transfer
        if move is Move.RETIRE:
            if message == self._paired:
                self._overdue = message  # waiting for it would wait for the early receive too
            else:
                self._retire(message)
            return
        self._done += 1
        if move is Move.SEND:
            self._send(message)
        elif message not in self._early:
            self._receive(message)
            if message in self._just_before_send:
                self._is_batch_full = True
                return
        if is_alone := move is Move.RECEIVE or self._is_batch_full:
            self._is_batch_full = False
            self.port.flush()
        self._paired = message if self._receive_early(is_alone) and not is_alone else None
        self.port.flush()
        if self._overdue:
            self._retire(self._overdue)
            self._overdue = None

    def _receive_early(self, is_alone: bool) -> bool:
        count = len(self._early)
        for move, message in self._order[self._done : self._done + self._lookahead]:
            if move is Move.RECEIVE and message not in self._early:
                waits_for_send = is_alone and message in self._just_before_send
                if waits_for_send or not self._receivers[message[:2]].knows(message.microbatch):
                    break
                self._receive(message)
                self._early.add(message)
        return len(self._early) > count

    def _receive(self, message: Message) -> None:
        receiver = self._receivers[message[:2]]
        receiver.post(message.microbatch)
        self._breaks.update(receiver.breaks)

    def _send(self, message: Message) -> None:
        link = message[:2]
        if link not in self._link_breaks:
            self._link_breaks[link] = sorted(self._breaks)
        packet = self._ready.pop(message)
        self._senders[link].send(message.microbatch, packet, self._link_breaks[link])

    def _retire(self, message: Message) -> None:
        self._senders[message[:2]].retire(message.microbatch)


def _receives_just_before_sends(program: Program) -> set[Message]:
    return {
        first.message
        for first, second in pairwise(program)
        if isinstance(first, Transfer) and isinstance(second, Transfer)
        if (first.move, second.move) == (Move.RECEIVE, Move.SEND)
    }
