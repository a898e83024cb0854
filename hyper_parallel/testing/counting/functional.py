"""Know which functional collective a `c10d::` call serves, so that it counts under that key."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hyper_parallel.testing import _torch

KEYS = _torch.functional_collective_keys()


class _Thread(threading.local):
    key: Any = None


running = _Thread()


def _kernel(packet: Any, key: Any) -> Callable[..., Any]:
    @_torch.hidden_from_dynamo
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        outer = running.key
        running.key = outer or key
        try:
            return _torch.redispatch(packet, keys, args, **kwargs)
        finally:
            running.key = outer

    return kernel


_KERNELS = {packet.default: _kernel(packet, key) for packet, key in KEYS.items()}
_lock = threading.Lock()
_users: list[list[torch.library.Library]] = []


def _register() -> list[torch.library.Library]:
    spaces = {operator.namespace for operator in _KERNELS}
    libraries = {space: torch.library.Library(space, "IMPL") for space in spaces}
    for operator, kernel in _KERNELS.items():
        libraries[operator.namespace].impl(operator, kernel, "BackendSelect", with_keyset=True)
    return list(libraries.values())


@contextlib.contextmanager
def tracking_keys() -> Iterator[None]:
    """Keep `running.key` at the key of this thread's outermost functional collective."""
    with _lock:
        _users.append(_users[0] if _users else _register())
    try:
        yield
    finally:
        with _lock:
            libraries = _users.pop()
            if not _users:
                for library in libraries:
                    _torch.unregister(library)
