"""Functions that run whole on the shards, with autograd recording the local computation.

torch would first fold their batch dims into one, and a fold of two dims of which the inner is
sharded has no placement. Taking them whole also saves most of their dispatches.
"""

import functools
import string
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .dispatch import plans, remember
from .dtensor import DTensor, cross
from .layout import Layout, dense_stride, gradient_layout, memory_order
from .placements import AVG, REPLICATE, SUM, Partial
from .plan import arranged
from .planner import choose
from .rules.indexing import embedding
from .rules.matmul import product
from .rules.neural import attention
from .schema import describe, map_tensors, tensors_in, unwrap
from .signature import Call, Chosen, Signature, broadcast_shape, labelled


def _linear(call: Call) -> Signature | None:
    if call.weight.ndim != 2 or not call.input.ndim:
        return None
    rows = call.input.labels()[:-1]
    factors = {call.input: [*rows, "in"], call.weight: ["out", "in"]}
    return product(call, factors, [*rows, "out"], call.get("bias"))


def _matmul(call: Call) -> Signature | None:
    left, right = call.input, call.other
    if len(call.tensors) != 2 or min(left.ndim, right.ndim) < 1 or max(left.ndim, right.ndim) < 3:
        return None
    batch = broadcast_shape([left.shape[:-2], right.shape[:-2]])
    names = list(range(len(batch)))
    factors = {
        t: t.broadcast([*batch, *t.shape[-2:]], [*names, *own]) if t.ndim > 1 else ["k"]
        for t, own in ((left, "mk"), (right, "kn"))
    }
    return product(call, factors, [*names, *"m" * (left.ndim > 1), *"n" * (right.ndim > 1)])


def _einsum(call: Call) -> Signature | None:
    equation, arrow, output = call.equation.replace(" ", "").partition("->")
    terms = equation.split(",")
    # With one operand the result may be a view, and with integers its dtype depends on the shapes.
    if not len(terms) == len(call.tensors) > 1 or not all(
        t.dtype.is_floating_point for t in call.tensors
    ):
        return None

    def expand(term: str, dots: int) -> list[Any]:
        before, ellipsis, after = term.partition("...")
        return [*before, *(range(-dots, 0) if ellipsis else ()), *after]

    labels = {
        t: expand(term, t.ndim - len(term) + 3) for t, term in zip(call.tensors, terms, strict=True)
    }
    if any(len(names) != t.ndim or len(set(names)) != t.ndim for t, names in labels.items()):
        return None
    sizes: dict[Any, int] = {}
    for tensor, names in labels.items():
        sizes.update((n, size) for n, size in zip(names, tensor.shape, strict=True) if size != 1)
    if not arrow:
        output = "..." + "".join(sorted(c for c in string.ascii_letters if equation.count(c) == 1))
    dots = len({name for names in labels.values() for name in names if isinstance(name, int)})
    factors = {
        t: t.broadcast([sizes.get(n, 1) for n in names], names) for t, names in labels.items()
    }
    return product(call, factors, expand(output, dots))


def _einsum_order(call: Call) -> tuple[int, ...]:
    """Its result lies in memory as torch's steps leave it, which tiny operands show."""
    shapes = [[min(size, 2) for size in t.shape] for t in call.tensors]
    tiny = [
        torch.empty_strided(shape, dense_stride(shape, t.layout.order), device="cpu")
        for shape, t in zip(shapes, call.tensors, strict=True)
    ]
    return memory_order(torch.einsum(call.equation, *tiny).stride())


def _attention(call: Call) -> Signature | None:
    query, key, value = call.query, call.key, call.value
    # Dropout must be drawn for the whole tensor.
    if call.get("dropout_p") or not query.ndim == key.ndim == value.ndim > 2:
        return None
    inputs = attention(call, query, call.get("attn_mask"))
    heads = query.ndim - 3
    grouped = (
        {heads: [t.shape[heads] for t in (query, key, value)]} if call.get("enable_gqa") else None
    )
    return labelled(call, inputs, [inputs[query]], scaled=grouped, keeps_order=True)


def _rms_norm(call: Call) -> Signature:
    rows = range(call.input.ndim - len(call.normalized_shape))
    return labelled(
        call, {call.input: rows}, [rows], keeps_order=call.input.is_channels_last, takes_empty=True
    )


def _embedding(call: Call) -> Signature | None:
    return None if call.get("scale_grad_by_freq") or call.get("sparse") else embedding(call)


class _Fused(NamedTuple):
    rule: Callable[[Call], Any]
    parameters: str


MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
FUSED: dict[Callable, _Fused] = {
    **dict.fromkeys(MATMULS, _Fused(_matmul, "input other")),
    functional.linear: _Fused(_linear, "input weight bias"),
    functional.rms_norm: _Fused(_rms_norm, "input normalized_shape"),
    torch.einsum: _Fused(_einsum, "equation"),
    torch.embedding: _Fused(_embedding, "weight indices padding_idx scale_grad_by_freq sparse"),
    functional.scaled_dot_product_attention: _Fused(
        _attention, "query key value attn_mask dropout_p is_causal"
    ),
}


class FusedPlan:
    def __init__(self, function: Callable, call: Call, signature: Signature) -> None:
        self.order = call.tensors[0].layout.order if signature.keeps_order else None
        if function is torch.einsum:
            self.order = _einsum_order(call)
        self.grid = grid = call.tensors[0].layout.grid
        options = [option for option in signature.options if AVG not in option.outputs]
        self.choice = choose(grid, call.tensors, options, ())
        self.output: Layout | None = None
        # For each input: its layout, the one it is needed in, and the same for its gradient.
        self.crossings = [self._crossing(index, t.layout) for index, t in enumerate(call.tensors)]
        targets = [target for _, target, _, _ in self.crossings]
        chosen = Chosen(dict(zip(call.tensors, targets, strict=True)), [])
        self.kernel = signature.kernel(function, chosen) if signature.kernel else function
        self.is_idle = not signature.takes_empty and any(0 in t.local_shape for t in targets)

    def _crossing(self, index: int, source: Layout) -> tuple[Layout, Layout, Layout, Layout]:
        """A replicated input of work that the ranks share out gets a term of its gradient.

        If the input was whole to begin with, its gradient is left as it comes: more may follow.
        """
        target = self.choice.input(index, source)
        found = [
            REPLICATE if isinstance(p, Partial) else SUM if option and p is REPLICATE else p
            for p, option in zip(target.placements, self.choice.options, strict=True)
        ]
        wanted = [
            given if own is REPLICATE else own
            for given, own in zip(found, gradient_layout(source).placements, strict=True)
        ]
        layout = self.grid.layout
        return (
            source,
            target,
            layout(tuple(wanted), source.shape),
            layout(tuple(found), source.shape),
        )

    def output_layout(self, local: Tensor) -> Layout:
        if self.output is None:
            shape = self.choice.global_shape(0, local.shape)
            self.output = self.grid.layout(
                self.choice.placements(0), shape, dense_stride(shape, self.order)
            )
        return self.output

    def run(self, args: Any, kwargs: dict) -> DTensor:
        crossings = iter(self.crossings)
        shards, kwargs = map_tensors(lambda t: cross(t, *next(crossings), True), args, kwargs)
        if self.is_idle:
            local = _attend_to_nothing(*tensors_in(shards, kwargs))
        else:
            local = self.kernel(*shards, **kwargs)
        layout = self.output_layout(local)
        return cross(arranged(local, layout), layout, layout)


def _attend_to_nothing(query: Tensor, *others: Tensor) -> Tensor:
    """Attention kernels fail on empty shards. Backward must still reach every input."""
    nothing = functools.reduce(
        torch.add, [t.sum() for t in (query, *others) if t.is_floating_point()]
    )
    return nothing.to(query.dtype).expand(*query.shape[:-1], others[1].shape[-1])


def plan_for(function: Callable, args: Any, kwargs: dict) -> FusedPlan | None:
    """`None` leaves the function to torch, to be dispatched operator by operator."""
    parts = [function, *kwargs]
    unwrap((*args, *kwargs.values()), parts, True)
    key = tuple(parts)
    if key not in plans:
        rule, parameters = FUSED[function]
        grid, call = describe(
            function.__name__,
            args,
            kwargs,
            lambda args, kwargs: {**dict(zip(parameters.split(), args, strict=False)), **kwargs},
        )
        usable = grid.axes and "out" not in kwargs and all(t.layout.numel for t in call.tensors)
        signature = rule(call) if usable else None
        remember(key, signature and FusedPlan(function, call, signature))
    return plans.get(key)
