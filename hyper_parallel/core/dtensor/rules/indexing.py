"""Reading and writing by index."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..layout import Layout
from ..placements import SUM
from ..signature import Call, Chosen, Signature, broadcast_shape, labelled, rule
from .reduction import along


def look_up(
    table: Tensor, layout: Layout, dim: int, indices: Tensor, read: Callable, spread: Callable
) -> Tensor:
    """This rank's term of a lookup along a sharded dim: zero where another rank holds the index.

    `read(table, indices)` does the lookup, and `spread` shapes a mask of the indices to fit it.
    """
    start, length = layout.offset[dim], layout.local_shape[dim]
    shifted = indices - start
    # An index that no rank holds stays out of range, so that the lookup refuses it.
    elsewhere = (
        (indices >= 0) & (indices < layout.shape[dim]) & ((shifted < 0) | (shifted >= length))
    )
    if not length:
        shape = [1 if d == dim else size for d, size in enumerate(table.shape)]
        table, shifted = torch.cat([table, table.new_zeros(shape)], dim), indices.clamp(max=0) - 1
    return read(table, shifted.masked_fill(elsewhere, 0)).masked_fill(spread(elsewhere), 0)


@rule("embedding")
def embedding(call: Call) -> Signature | None:
    def kernel(op: Callable, chosen: Chosen) -> Callable:
        layout = chosen.inputs[call.weight]
        is_empty = 0 in (*layout.local_shape[1:], *chosen.inputs[call.indices].local_shape)
        if 0 not in layout.cuts and not is_empty:
            return op
        padding = call.padding_idx - layout.offset[0]
        padding = padding if call.padding_idx >= 0 and 0 <= padding < layout.local_shape[0] else -1

        def read(table: Tensor, indices: Tensor) -> Tensor:
            # The operator's second derivative fails on an empty result.
            return table[indices] if is_empty else op(table, indices, padding)

        return lambda weight, indices, *_: look_up(
            weight, layout, 0, indices, read, lambda mask: mask[..., None]
        )

    if call.weight.ndim != 2:
        return None
    labels = call.indices.labels()
    inputs = {call.weight: ["vocabulary", "hidden"], call.indices: labels}
    return labelled(
        call,
        inputs,
        [[*labels, "hidden"]],
        reduce=SUM,
        linear=[[call.weight]],
        kernel=kernel,
        takes_empty=True,
    )


@rule("embedding_dense_backward")
def _embedding_backward(call: Call) -> Signature:
    labels = [None] * call.indices.ndim if call.scale_grad_by_freq else call.indices.labels()
    inputs = {call.grad_output: [*labels, "hidden"], call.indices: labels}
    return labelled(call, inputs, [[None, "hidden"]], reduce=SUM, linear=[[call.grad_output]])


@rule("index_select gather")
def _read_along(call: Call) -> Signature | None:
    table, dim = call.self, call.self.wrap_dim(call.dim)
    if not table.ndim or not call.index.ndim or not all(t.layout.numel for t in call.tensors):
        return None
    output = [("picked" if d == dim else d) for d in range(table.ndim)]
    gathers = call.name == "gather"
    fit = [-1 if d == dim else 1 for d in range(table.ndim)]

    def kernel(op: Callable, chosen: Chosen) -> Callable:
        layout = chosen.inputs[table]
        if dim not in layout.cuts:
            return op
        return lambda local, _, index, **__: look_up(
            local,
            layout,
            dim,
            index,
            lambda local, index: op(local, dim, index),
            lambda mask: mask if gathers else mask.view(fit),
        )

    inputs = {table: table.labels(), call.index: output if gathers else ["picked"]}
    if gathers and call.index.ndim != table.ndim:
        return None
    return labelled(call, inputs, [output], reduce=SUM, linear=[[table]], kernel=kernel)


@rule("scatter scatter_add scatter_reduce")
def _scatter(call: Call) -> Signature:
    adds = call.name == "scatter_add"
    return along(call, linear=[[call.self, call.src]] if adds else [])


@rule("index_add index_copy index_fill index_reduce")
def _write_along(call: Call) -> Signature:
    labels, source = call.self.labels(call.dim), call.get("source")
    inputs = {call.self: labels}
    if source is not None:
        if source.ndim != call.self.ndim:
            return Signature([])
        inputs[source] = labels
    adds = call.name == "index_add"
    return labelled(call, inputs, [labels], linear=[[call.self, source]] if adds else [])


def _advanced(call: Call) -> tuple[dict[Any, list], list, list[int]] | None:
    """The labels of the inputs of `self[indices]`, and the labels and shape of the result."""
    tensor, indices = call.self, call.indices
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    masks = any(indices[dim].dtype in (torch.bool, torch.uint8) for dim in dims)
    if masks or not dims or len(indices) > tensor.ndim:
        return None
    picked = broadcast_shape(indices[dim].shape for dim in dims)
    names = [("picked", dim) for dim in range(len(picked))]
    inputs = {indices[dim]: indices[dim].broadcast(picked, names) for dim in dims}
    inputs[tensor] = tensor.labels(*dims)
    rest = [dim for dim in range(tensor.ndim) if dim not in dims]
    at = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    sizes = [tensor.shape[dim] for dim in rest]
    return inputs, [*rest[:at], *names, *rest[at:]], [*sizes[:at], *picked, *sizes[at:]]


@rule("index _unsafe_index")
def _index(call: Call) -> Signature | None:
    found = _advanced(call)
    return found and labelled(call, found[0], [found[1]], selects=[call.self])


@rule("index_put _index_put_impl _unsafe_index_put")
def _index_put(call: Call) -> Signature | Callable | None:
    found, values = _advanced(call), call.values
    if found:
        inputs, labels, shape = found
        inputs[values] = values.broadcast(shape, labels)
        linear = [[call.self, values]]
        return labelled(call, inputs, [inputs[call.self]], linear=linear)
    [mask, *others] = call.indices
    fills = mask and not others and mask.dtype is torch.bool and not values.ndim
    if not fills or call.accumulate or mask.shape != call.self.shape[: mask.ndim]:
        return None
    fill = Tensor.masked_fill_ if call.in_place else Tensor.masked_fill
    trailing = (..., *[None] * (call.self.ndim - mask.ndim))
    return lambda tensor, indices, value, *_: fill(tensor, indices[0][trailing], value)


@rule("bucketize take")
def _lookup_in_whole(call: Call) -> Signature:
    keys = call.index if call.name == "take" else call.self
    return labelled(call, {keys: keys.labels()}, [keys.labels()])


@rule("isin")
def _isin(call: Call) -> Signature | None:
    keys = call.get("elements")
    return keys and labelled(call, {keys: keys.labels()}, [keys.labels()])


@rule("searchsorted")
def _searchsorted(call: Call) -> Signature | None:
    sequence, keys = call.sorted_sequence, call.self
    if keys not in call.tensors:
        return None
    inputs = {sequence: sequence.labels(-1), call.sorter: sequence.labels(-1), keys: keys.labels()}
    return labelled(call, inputs, [keys.labels()])


@rule("histc")
def _histogram(call: Call) -> Signature | None:
    if call.min == call.max:
        return None
    return labelled(call, {call.self: call.self.labels()}, [[None]], reduce=SUM)
