"""Pickled messages over a socket between the controller and one process."""

import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("Q")
_READ_BYTES = 2**16


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._buffer = bytearray()
        self._ready: list[Any] = []

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def read(self) -> list[Any]:
        """Read once, and return the messages that this completes. EOFError if the peer is gone."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except ConnectionResetError:
            data = b""
        if not data:
            raise EOFError
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages.append(pickle.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages

    def receive(self) -> Any:
        while not self._ready:
            self._ready = self.read()
        return self._ready.pop(0)
