"""All the packets of one rank in one step, whether or not they leave the rank."""

from collections import deque
from collections.abc import Mapping

from hyper_parallel.core.pipeline.actions import Message
from hyper_parallel.core.pipeline.channel import Port, Receiver, Sender
from hyper_parallel.core.pipeline.packet import Packet, Refusal
from hyper_parallel.core.pipeline.program import Move, Program, Transfer, posting_order


class Mailroom:
    """`breaks` are the microbatches at which this rank's own inputs change shape."""

    def __init__(
        self, program: Program, home: Mapping[int, int], port: Port, breaks: set[int]
    ) -> None:
        self.home, self.port, self.breaks = home, port, breaks
        self._unposted = deque(posting_order(program))
        self._is_ahead = False
        self._ready: dict[Message, Packet | Refusal] = {}
        self._senders: dict[tuple[int, int], Sender] = {}
        self._receivers: dict[tuple[int, int], Receiver] = {}

    def put(self, message: Message, packet: Packet | Refusal) -> None:
        self._ready[message] = packet

    def take(self, message: Message) -> Packet | Refusal:
        if message in self._ready:
            return self._ready.pop(message)
        return self._receivers[message[:2]].take(message.microbatch)

    def transfer(self, transfer: Transfer) -> None:
        move, message = transfer
        if move is Move.RETIRE:
            self._senders[message[:2]].retire(message.microbatch)
            return
        if not self._is_ahead:
            self._post_next()
        # Posting the next receive now overlaps it with compute. This keeps the order and never
        # blocks, so the verifier's proof still holds.
        self._is_ahead = self._can_prefetch()
        if self._is_ahead:
            self._post_next()

    def _can_prefetch(self) -> bool:
        if not self._unposted:
            return False
        _, message = self._unposted[0]
        receiver = self._receivers.get(message[:2])
        return receiver is not None and receiver.knows(message.microbatch)

    def _post_next(self) -> None:
        move, message = self._unposted.popleft()
        source, target, microbatch = message
        link = source, target
        if move is Move.RECEIVE:
            if link not in self._receivers:
                self._receivers[link] = Receiver(self.port, self.home[source])
            self._receivers[link].post(microbatch)
            return
        if link not in self._senders:
            what = f"the {'outputs' if target > source else 'input gradients'} of stage {source}"
            breaks = self.breaks.union(*(receiver.breaks for receiver in self._receivers.values()))
            self._senders[link] = Sender(self.port, self.home[target], what, sorted(breaks))
        self._senders[link].send(microbatch, self._ready.pop(message))
