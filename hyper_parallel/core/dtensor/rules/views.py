"""Views, their copying twins and their gradients, and joining tensors."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ..signature import Call, Chosen, Signature, labelled, local_size, rule


def _view(call: Call, inputs: Sequence[Any], output: Sequence[Any], **fields: Any) -> Signature:
    """The operator only picks values of its first tensor, and its output shape needs `meta`."""
    tensor = call.tensors[0]
    fields.setdefault("selects", [tensor])
    return labelled(call, {tensor: inputs}, [output], meta=True, takes_empty=True, **fields)


def _without(labels: Sequence[Any], *dims: int) -> list[Any]:
    return [label for dim, label in enumerate(labels) if dim not in dims]


def _inserted(labels: Sequence[Any], dim: int) -> list[Any]:
    if not -len(labels) - 1 <= dim <= len(labels):
        raise IndexError(f"Dimension {dim} is out of range for {len(labels) + 1} dims")
    dim %= len(labels) + 1
    return [*labels[:dim], None, *labels[dim:]]


def _by_elements_before(shape: Sequence[int]) -> dict[tuple[int, bool], int]:
    before = itertools.accumulate(shape, operator.mul, initial=1)
    return {
        (count, size == 1): dim
        for dim, (count, size) in enumerate(zip(before, shape, strict=False))
    }


@rule("view _unsafe_view view_copy _reshape_copy")
def _reshape(call: Call) -> Signature | None:
    """A dim stays sharded as the dim that starts at the same element, if the cuts coincide."""
    tensor = call.self
    if "dtype" in call.arguments:
        resized = call.dtype.itemsize != tensor.dtype.itemsize
        labels = tensor.labels(-1) if resized else tensor.labels()
        return _view(call, labels, labels, selects=())
    size = list(call.size)
    if not tensor.layout.numel or 0 in size:
        labels = tensor.labels() if tensor.shape == tuple(size) else []
        return _view(call, labels, labels, local_arguments=local_size("size"))
    if -1 in size:
        size[size.index(-1)] = tensor.layout.numel // abs(math.prod(size))
    inputs: list[Any] = [None] * tensor.ndim
    output: list[Any] = [None] * len(size)
    scaled = {}
    targets = _by_elements_before(size)
    for dim, length in enumerate(tensor.shape):
        target = targets.get((math.prod(tensor.shape[:dim]), length == 1))
        if target is not None and output[target] is None and dim in tensor.layout.cuts:
            inputs[dim] = output[target] = dim
            scaled[dim] = (size[target], length)
    return _view(call, inputs, output, scaled=scaled, local_arguments=local_size("size"))


@rule("t t_copy transpose transpose_copy permute permute_copy")
def _permute(call: Call) -> Signature:
    tensor, labels = call.self, call.self.labels()
    if "dims" in call.arguments:
        return _view(call, labels, [tensor.wrap_dim(dim) for dim in call.dims])
    first, second = tensor.wrap_dim(call.get("dim0", 0)), tensor.wrap_dim(call.get("dim1", -1))
    return _view(call, labels, [{first: second, second: first}.get(dim, dim) for dim in labels])


@rule("alias_copy detach_copy lift_fresh lift_fresh_copy")
def _same(call: Call) -> Signature:
    return _view(call, call.self.labels(), call.self.labels())


@rule("_conj _neg_view view_as_real view_as_real_copy view_as_complex view_as_complex_copy")
def _complex(call: Call) -> Signature:
    labels = call.self.labels(-1) if "as_complex" in call.name else call.self.labels()
    return _view(call, labels, labels, selects=(), linear=[call.tensors])


@rule("unsqueeze unsqueeze_copy")
def _unsqueeze(call: Call) -> Signature:
    return _view(call, call.self.labels(), _inserted(call.self.labels(), call.dim))


@rule("squeeze squeeze_copy")
def _squeeze(call: Call) -> Signature:
    tensor, asked = call.self, call.get("dim", range(call.self.ndim))
    asked = set(map(tensor.wrap_dim, [asked] if isinstance(asked, int) else asked))
    dims = [dim for dim, size in enumerate(tensor.shape) if size == 1 and dim in asked]

    # A shard may have length 1 where the whole tensor does not.
    def kernel(op: Callable, chosen: Chosen) -> Callable:
        if call.name == "squeeze":
            return lambda local, *_: local.squeeze(dims)
        return lambda local, *_: local.squeeze(dims).clone()

    return _view(call, tensor.labels(), _without(tensor.labels(), *dims), kernel=kernel)


@rule("expand expand_copy")
def _expand(call: Call) -> Signature:
    tensor, lead = call.self, len(call.size) - call.self.ndim
    pairs = zip(tensor.shape, call.size[max(lead, 0) :], strict=False)
    labels = [dim if new in (-1, old) else None for dim, (old, new) in enumerate(pairs)]
    return _view(call, labels, [None] * lead + labels, local_arguments=local_size("size"))


@rule("repeat")
def _repeat(call: Call) -> Signature:
    lead = max(len(call.repeats) - call.self.ndim, 0)
    labels = [dim if times == 1 else None for dim, times in enumerate(call.repeats[lead:])]
    return labelled(call, {call.self: labels}, [[None] * lead + labels], selects=call.tensors)


def _spans(size: int, start: int | None, end: int | None, step: int) -> bool:
    return step == 1 and slice(start, end).indices(size)[:2] == (0, size)


@rule("slice slice_copy")
def _slice(call: Call) -> Signature:
    tensor, dim = call.self, call.self.wrap_dim(call.dim)
    if tensor.ndim and _spans(tensor.shape[dim], call.start, call.end, call.step):
        return _view(call, tensor.labels(), tensor.labels())
    return _view(call, tensor.labels(dim), tensor.labels(dim))


@rule("""
    narrow_copy split split_copy unsafe_split split_with_sizes split_with_sizes_copy
    unsafe_split_with_sizes unfold unfold_copy
""")
def _pieces(call: Call) -> Signature:
    labels = call.self.labels(call.get("dim", call.get("dimension")))
    return _view(call, labels, labels)


@rule("select select_copy unbind unbind_copy")
def _select(call: Call) -> Signature:
    labels = call.self.labels()
    return _view(call, labels, _without(labels, call.self.wrap_dim(call.dim)))


@rule("diagonal diagonal_copy")
def _diagonal(call: Call) -> Signature:
    tensor = call.self
    dims = tensor.wrap_dim(call.dim1), tensor.wrap_dim(call.dim2)
    return _view(call, tensor.labels(), _without(tensor.labels(), *dims))


def _around_diagonal(labels: Sequence[Any], first: int, second: int) -> list[Any]:
    """The labels of a matrix, given those of its diagonal."""
    ndim, rest = len(labels) + 1, iter(labels)
    whole = (first % ndim, second % ndim)
    return [None if dim in whole else next(rest) for dim in range(ndim)]


@rule("diag_embed")
def _diag_embed(call: Call) -> Signature:
    labels = call.self.labels(-1)
    output = _around_diagonal(labels, call.dim1, call.dim2)
    return labelled(call, {call.self: labels}, [output], linear=[call.tensors])


@rule("slice_backward select_backward diagonal_backward unfold_backward")
def _view_backward(call: Call) -> Signature:
    grad, sizes = call.tensors[0], call.input_sizes
    labels = output = grad.labels()
    if call.name == "select_backward":
        output = _inserted(labels, call.dim)
    elif call.name == "diagonal_backward":
        output = _around_diagonal(labels, call.dim1, call.dim2)
    elif call.name == "unfold_backward":
        output = [None if d == call.dim % len(sizes) else d for d in range(len(sizes))]
    elif not _spans(sizes[call.dim], call.start, call.end, call.step):
        output = grad.labels(call.dim)
    local = local_size("input_sizes")
    return _view(call, labels, output, selects=(), linear=[[grad]], local_arguments=local)


@rule("slice_scatter select_scatter diagonal_scatter")
def _view_scatter(call: Call) -> Signature:
    dims = [call.self.wrap_dim(call.get(n)) for n in ("dim", "dim1", "dim2") if n in call.arguments]
    labels = call.self.labels(*dims)
    source = labels if call.name == "slice_scatter" else _without(labels, *dims)
    return labelled(call, {call.self: labels, call.src: source}, [labels], selects=call.tensors)


@rule("cat")
def _cat(call: Call) -> Signature:
    # torch skips one-dimensional empty tensors, whatever the rank of the others.
    joined = [tensor for tensor in call.tensors if tensor.shape != (0,)] or call.tensors
    inputs = {tensor: tensor.labels(call.dim) for tensor in joined}
    keeps = all(tensor.is_channels_last for tensor in joined)
    fields: dict[str, Any] = {"selects": call.tensors, "takes_empty": True, "keeps_order": keeps}
    return labelled(call, inputs, [inputs[joined[0]]], **fields)


@rule("stack")
def _stack(call: Call) -> Signature:
    inputs = {tensor: tensor.labels() for tensor in call.tensors}
    output = _inserted(call.tensors[0].labels(), call.dim)
    return labelled(call, inputs, [output], selects=call.tensors, takes_empty=True)


@rule("tril triu")
def _triangle(call: Call) -> Signature:
    def local_arguments(chosen: Chosen) -> dict[str, Any]:
        *_, row, column = 0, 0, *chosen.inputs[call.self].offset
        return {"diagonal": call.diagonal + row - column}

    labels = call.self.labels()
    return labelled(
        call, {call.self: labels}, [labels], linear=[call.tensors], local_arguments=local_arguments
    )


@rule("constant_pad_nd")
def _pad(call: Call) -> Signature:
    padded = [
        -1 - index // 2 for index, amount in enumerate(call.pad[: 2 * call.self.ndim]) if amount
    ]
    labels = call.self.labels(*padded)
    linear = [] if call.value else [call.tensors]
    keeps = call.self.is_channels_last
    return labelled(call, {call.self: labels}, [labels], linear=linear, keeps_order=keeps)


@rule("as_strided as_strided_copy as_strided_scatter")
def _as_strided(call: Call) -> None:
    """Gathering gives back the whole tensor's storage only if it has no gaps and no offset."""
    layout = call.self.layout
    if not layout.is_replicated and (
        not layout.is_dense or (layout.start and call.storage_offset is not None)
    ):
        raise NotImplementedError(
            f"{call.name} reaches outside this view of a {layout.placements} DTensor; "
            "clone it, or redistribute its base to Replicate()"
        )
