"""Operators that reduce, scan or reorder along some dims, and leave the others alone."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..layout import Layout
from ..placements import MAX, MIN, PRODUCT, SUM, NormPartial, Partial
from ..signature import Call, Chosen, Option, Signature, broadcast_shape, labelled, rule


def _dims(value: Any) -> list[int]:
    return [value] if isinstance(value, int) else list(value or ())


def reduced_dims(call: Call) -> set[int]:
    dim = call.get("dim")
    if dim == [] and call.name in ("any", "all"):
        return set()
    return set(map(call.self.wrap_dim, _dims(dim))) or set(range(call.self.ndim))


def reduction(
    call: Call, partial: Partial | None = None, repeats: bool = False, **fields: Any
) -> Signature:
    """With `repeats`, an input that already is `partial` stays so."""
    dims, labels = reduced_dims(call), call.self.labels()
    if call.get("keepdim"):
        kept = [None if dim in dims else dim for dim in labels]
    else:
        kept = [dim for dim in labels if dim not in dims]
    signature = labelled(call, {call.self: labels}, [kept], reduce=partial, **fields)
    if repeats and partial and call.get("dtype") is None:
        signature.options.append(Option((partial,), (partial,)))
    return signature


def _linear(call: Call) -> list:
    return [call.tensors] if call.get("dtype") in (None, call.self.dtype) else []


def weighed(op: Callable, layout: Layout, dims: Iterable[int]) -> Callable:
    """Weigh a mean over this rank's part of `dims` by the size of that part."""
    share = math.prod(layout.local_shape[d] / layout.shape[d] for d in dims if d in layout.cuts)
    return op if share == 1 else lambda *args, **kwargs: op(*args, **kwargs).mul_(share)


@rule("sum")
def _sum(call: Call) -> Signature:
    return reduction(call, SUM, linear=_linear(call), takes_empty=True)


@rule("nansum count_nonzero")
def _count(call: Call) -> Signature:
    return reduction(call, SUM)


@rule("mean")
def _mean(call: Call) -> Signature:
    def kernel(op: Callable, chosen: Chosen) -> Callable:
        return weighed(op, chosen.inputs[call.self], reduced_dims(call))

    return reduction(call, SUM, linear=_linear(call), kernel=kernel)


@rule("prod")
def _prod(call: Call) -> Signature:
    return reduction(call, None if (call.dtype or call.self.dtype).is_complex else PRODUCT)


@rule("amax amin")
def extreme(call: Call) -> Signature:
    return reduction(call, MAX if call.name.endswith("max") else MIN, repeats=True)


@rule("aminmax")
def _both_extremes(call: Call) -> Signature:
    options = reduction(call, MIN).options
    return Signature([o._replace(outputs=(MIN, MAX)) if MIN in o.outputs else o for o in options])


@rule("any all _is_any_true _is_all_true")
def _logical(call: Call) -> Signature:
    return reduction(call, MAX if "any" in call.name else MIN)


@rule("linalg_vector_norm norm")
def _norm(call: Call) -> Signature:
    power = call.get("ord", call.get("p"))
    power = 2 if power is None else power
    if power in (0, 1):
        return reduction(call, SUM)
    if math.isinf(power):
        return reduction(call, MAX if power > 0 else MIN)
    return reduction(call, NormPartial(power) if power > 0 else None, repeats=True)


@rule("median nanmedian mode kthvalue")
def _over_whole_dims(call: Call) -> Signature:
    return reduction(call)


@rule("""
    _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data
    cumprod cummax cummin logcumsumexp glu glu_backward _fft_c2c _fft_r2c _fft_c2r
""")
def along(call: Call, dims: Any = None, **fields: Any) -> Signature:
    """Inputs and outputs agree on every dim but `dims`."""
    dims = _dims(call.get("dim", -1) if dims is None else dims)
    inputs = {tensor: tensor.labels(*dims) for tensor in call.tensors}
    return labelled(call, inputs, [inputs[call.tensors[0]]], **fields)


@rule("sort")
def _sort(call: Call) -> Signature:
    return along(call, keeps_order=True)


@rule("cumsum")
def _cumsum(call: Call) -> Signature:
    return along(call, linear=_linear(call))


@rule("flip roll rot90")
def _reorder(call: Call) -> Signature:
    flattens = call.name == "roll" and not call.dims
    dims = range(call.self.ndim) if flattens else call.dims
    return along(call, dims, selects=call.tensors, keeps_order=call.name != "roll")


@rule("renorm")
def _renorm(call: Call) -> Signature:
    kept = call.self.wrap_dim(call.dim)
    return along(call, [dim for dim in range(call.self.ndim) if dim != kept])


@rule("linalg_cross")
def _cross(call: Call) -> Signature:
    shape = broadcast_shape(tensor.shape for tensor in call.tensors)
    labels = call.self.labels(call.dim)
    if call.self.ndim != call.other.ndim:
        return Signature([])
    return labelled(call, {t: t.broadcast(shape, labels) for t in call.tensors}, [labels])


@rule("dist")
def _dist(call: Call) -> Callable:
    return lambda first, second, p=2: torch.linalg.vector_norm(first - second, p)


@rule("_local_scalar_dense _linalg_check_errors _assert_async allclose")
def _needs_every_value(call: Call) -> None:
    return None
