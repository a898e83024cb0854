"""See every operator on plain tensors, and every change of a storage's size."""

import contextlib
from typing import Any, TypeVar

import torch

from hyper_parallel.testing._torch import (
    TRACING_TENSORS,
    DispatchMode,
    has_own_dispatch,
    hidden_from_dynamo,
)
from hyper_parallel.testing.sanitize.operators import Effect, Operator, describe
from hyper_parallel.testing.sanitize.patching import Announced, apply_patches
from hyper_parallel.testing.sanitize.pinning import pinned_factory

Self = TypeVar("Self", bound="Observer")

# By `id`, because an overload hashes in Python. Holding the overload keeps its id taken.
_operators: dict[int, tuple[Operator, object]] = {}


class Observer(DispatchMode):
    """A context manager. `cleanup` is closed on the way out."""

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `operator`, which is not a view, and return its result."""
        raise NotImplementedError

    def resized(self, storage: torch.UntypedStorage, before: int, after: int) -> None:
        """`storage` gives up its `before` bytes for `after` new ones."""
        raise NotImplementedError

    def __enter__(self: Self) -> Self:
        self.cleanup = contextlib.ExitStack()
        resize = Announced(torch.UntypedStorage.resize_, self._resizing)
        apply_patches(self.cleanup, [(torch.UntypedStorage, "resize_", resize)])
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        with self.cleanup:
            super().__exit__(*exception)

    def _resizing(self, storage: torch.UntypedStorage, size: object = None) -> None:
        if isinstance(size, int) and size >= 0 and storage.resizable():
            self.resized(storage, storage.nbytes(), size)

    @hidden_from_dynamo
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for cls in types:
            if issubclass(cls, TRACING_TENSORS):
                return func(*args, **kwargs)
            if has_own_dispatch(cls):
                return NotImplemented  # The subclass runs, and its own operators come back here.
        known = _operators.get(id(func))
        if known is None:
            known = _operators[id(func)] = describe(func), func
        operator = known[0]
        effect = operator.effect
        if effect is Effect.NOTHING or pinned_factory.running:
            return operator.call(*args, **kwargs)
        if effect is Effect.MAYBE_VIEW:
            DispatchMode.__enter__(self)
            try:
                return operator.call(*args, **kwargs)
            finally:
                DispatchMode.__exit__(self, None, None, None)
        if effect is Effect.RESIZE and args[0].layout is torch.strided:
            storage = args[0].untyped_storage()
            before = storage.nbytes()
            result = operator.call(*args, **kwargs)
            if storage.nbytes() != before:
                self.resized(storage, before, storage.nbytes())
            return result
        return self.run(operator, args, kwargs)


def results(result: Any) -> list[Any]:
    """What an operator returned, as a flat list."""
    if type(result) not in (list, tuple):
        return [result]
    return [leaf for item in result for leaf in results(item)]
