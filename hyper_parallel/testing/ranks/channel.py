"""Pickled messages over a socket between the controller and one process."""

import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("Q")
_HEAD = _LENGTH.size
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
        if not buffer and len(data) > _HEAD and len(data) == _HEAD + _LENGTH.unpack_from(data)[0]:
            return [pickle.loads(data[_HEAD:])]
        buffer += data
        messages = []
        while len(buffer) >= _HEAD:
            end = _HEAD + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages.append(pickle.loads(buffer[_HEAD:end]))
            del buffer[:end]
        return messages

    def receive(self) -> Any:
        while not self._ready:
            self._ready = self.read()
        return self._ready.pop(0)
