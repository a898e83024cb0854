"""Know which functional collective a `c10d::` call serves, so that it counts under that key."""

import threading
from collections.abc import Callable
from typing import Any

from hyper_parallel.testing import _torch
from hyper_parallel.testing.kernels import Kernels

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


# While registered, they keep `running.key` at that of the thread's outermost functional collective.
KEY_KERNELS = Kernels({packet.default: _kernel(packet, key) for packet, key in KEYS.items()})
