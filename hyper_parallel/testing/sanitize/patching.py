"""Replace parts of torch for a while."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import pytest

from hyper_parallel.testing._torch import hidden_from_dynamo

Patch = tuple[object, str, object]


def apply_patches(stack: contextlib.ExitStack, patches: Iterable[Patch]) -> None:
    """Set each `(owner, name, value)` until `stack` closes."""
    monkeypatch = stack.enter_context(pytest.MonkeyPatch.context())
    for owner, name, value in patches:
        monkeypatch.setattr(owner, name, value, raising=False)


class StandIn:
    """Takes the place of one of torch's functions or methods, and compares equal to it.

    Tensor subclasses and Dynamo look functions up in tables, which may have been filled before or
    after the replacement.
    """

    def __init__(self, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self.original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or isinstance(self.original, types.BuiltinFunctionType):
            return self
        return types.MethodType(self, instance)

    def __eq__(self, other: object) -> bool:
        return other is self or self.original == other

    def __hash__(self) -> int:
        return hash(self.original)

    def __repr__(self) -> str:
        return repr(self.original)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.original.__reduce__()


class Announced(StandIn):
    """A method that first shows its positional arguments to `listener`."""

    def __init__(self, original: Callable[..., Any], listener: Callable[..., None]) -> None:
        super().__init__(original)
        self.listener = listener

    @hidden_from_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.listener(*args)
        return self.original(*args, **kwargs)
