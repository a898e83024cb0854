"""Python kernels in torch's dispatcher, which are registered only while somebody needs them."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from hyper_parallel.testing import _torch


class Kernels:
    """Each is called with the dispatch keys first, just before its operator's backend is chosen."""

    def __init__(self, by_operator: Mapping[Any, Callable[..., Any]]) -> None:
        self._by_operator = by_operator
        self._lock = threading.Lock()
        self._users = 0
        self._libraries: dict[str, torch.library.Library] = {}

    @contextlib.contextmanager
    def registered(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._register()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                while self._libraries and not self._users:
                    _torch.unregister(self._libraries.popitem()[1])

    def _register(self) -> None:
        for operator, kernel in self._by_operator.items():
            space = operator.namespace
            if space not in self._libraries:
                self._libraries[space] = torch.library.Library(space, "IMPL")
            self._libraries[space].impl(operator, kernel, "BackendSelect", with_keyset=True)
