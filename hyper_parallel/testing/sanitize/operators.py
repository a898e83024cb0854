"""What an operator does to its arguments, worked out once from its schema."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from hyper_parallel.testing._torch import (
    HigherOrderOperator,
    composite_kernel,
    operator_entry,
    operator_schema,
    with_lazy_views,
)


class Effect:
    """Not an enum, whose members take several times as long to look up."""

    NOTHING = "nothing"  # Views, and questions about shape.
    MAYBE_VIEW = "maybe view"  # `reshape`, `to`: seen undecomposed only in inference mode.
    ALLOCATE = "allocate"  # New memory, or memory made outside any operator, with no write.
    RESIZE = "resize"
    COMPUTE = "compute"
    COPY = "copy"
    TO_HOST = "to host"  # The host needs the result, so it waits for the stream.
    COMMUNICATE = "communicate"


_NAMED_EFFECTS = {
    Effect.NOTHING: """
        _unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk is_pinned is_set_to
        is_same_size is_contiguous record_stream size stride numel dim storage_offset sym_size
        sym_stride sym_numel sym_storage_offset _has_same_storage_numel _reinterpret_tensor
        _has_compatible_shallow_copy_type _assert_tensor_metadata""",
    Effect.ALLOCATE: """
        empty empty_like empty_strided empty_permuted new_empty new_empty_strided lift_fresh
        set_""",
    Effect.RESIZE: "resize_ resize_as_ resize_storage_bytes_",
    Effect.COPY: "copy_ _foreach_copy_ _to_copy",
    Effect.TO_HOST: """
        _local_scalar_dense item is_nonzero equal allclose nonzero masked_select bincount
        _unique _unique2 unique_dim unique_consecutive""",
}
_EFFECTS = {name: effect for effect, names in _NAMED_EFFECTS.items() for name in names.split()}
_COMMUNICATION = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional")
_UNDECLARED_WRITES = {("all_gather_copy_in", "all_gather_output")}


@dataclass(frozen=True, slots=True)
class Operator:
    """`operands` gives the position and name of each argument whose data is used, and whether it
    is written."""

    name: str
    call: Callable[..., Any]
    effect: str
    operands: tuple[tuple[int, str, bool], ...] = ()
    non_blocking_at: int = 0
    allocates: bool = False

    def tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[Any, bool]]:
        found = []
        for position, name, written in self.operands:
            value = args[position] if position < len(args) else kwargs.get(name)
            if type(value) in (list, tuple):
                found += [(item, written) for item in value]  # type: ignore[union-attr]
            elif value is not None:
                found.append((value, written))
        return found

    def is_non_blocking(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        at = self.non_blocking_at
        return bool(args[at] if at < len(args) else kwargs.get("non_blocking"))


def describe(overload: Any) -> Operator:
    if isinstance(overload, HigherOrderOperator):
        return Operator(overload.name(), overload, Effect.NOTHING)
    schema = operator_schema(overload)
    namespace, name = schema.name.split("::")
    call = operator_entry(overload)
    effect = _EFFECTS.get(name, Effect.COMPUTE)
    if namespace in _COMMUNICATION:
        effect = Effect.COMMUNICATE
    elif namespace in ("prim", "profiler"):
        effect = Effect.NOTHING
    elif effect is Effect.COMPUTE and (overload.is_view or torch.Tag.inplace_view in overload.tags):
        kernel = composite_kernel(overload)
        effect, call = (Effect.MAYBE_VIEW, kernel) if kernel else (Effect.NOTHING, call)
    elif namespace != "aten" or re.search("fft|linalg", name) or composite_kernel(overload):
        call = with_lazy_views(call)

    operands = []
    for position, argument in enumerate(schema.arguments):
        written = argument.is_write or (name, argument.name) in _UNDECLARED_WRITES
        if "Tensor" in str(argument.type) and _uses_data(namespace, name, effect, written):
            operands.append((position, argument.name, written))
    names = [argument.name for argument in schema.arguments]
    non_blocking_at = names.index("non_blocking") if effect is Effect.COPY else 0
    in_place = re.search(r"[^_]_$|_out$", name) or name in ("wait_tensor", "irecv")
    allocates = not (in_place or namespace == "c10d")
    return Operator(name, call, effect, tuple(operands), non_blocking_at, allocates)


def _uses_data(namespace: str, name: str, effect: str, written: bool) -> bool:
    if effect is Effect.COMMUNICATE:
        # The backend accounts for the buffers. Only these first copy their input.
        copies = name in ("all_reduce", "all_reduce_coalesced", "broadcast")
        return copies and namespace != "c10d"
    if effect is Effect.COMPUTE and namespace == "aten":
        return written or not (name.startswith("new_") or name.endswith("_like"))
    return effect in (Effect.COMPUTE, Effect.COPY, Effect.TO_HOST)
