"""Random operators. Every rank draws the whole tensor and keeps its block.

So values do not depend on the sharding, and the generators stay in step with plain torch's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..layout import Layout
from ..signature import Call, Chosen, Signature, rule
from .pointwise import elementwise, unread


def _whole_like(local: Tensor, layout: Layout) -> Tensor:
    return local.new_empty_strided(layout.shape, layout.stride)


@rule("bernoulli")
def _bernoulli(call: Call) -> Signature | None:
    if call.in_place or "p" in call.arguments:
        return _fill(call)

    # An element's draw does not depend on the other elements' probabilities.
    def kernel(op: Callable, chosen: Chosen) -> Callable:
        layout = chosen.inputs[call.self]

        def draw(local: Tensor, **kwargs: Any) -> Tensor:
            whole = local.new_zeros(layout.shape)
            layout.cut(whole).copy_(local)
            return layout.cut(op(whole, **kwargs)).clone()

        return draw

    return elementwise(call, kernel=kernel)


@rule("uniform normal random exponential cauchy log_normal geometric")
def _fill(call: Call) -> Signature | None:
    if len(call.tensors) > 1 or not call.in_place:
        return None

    def kernel(op: Callable, chosen: Chosen) -> Callable:
        layout = chosen.inputs[call.self]

        def fill(local: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return local.copy_(layout.cut(op(_whole_like(local, layout), *args, **kwargs)))

        return fill

    return elementwise(call, kernel=kernel)


@rule("rand_like randn_like randint_like")
def _like(call: Call) -> Signature:
    def kernel(op: Callable, chosen: Chosen) -> Callable:
        def draw(local: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            whole = op(_whole_like(local, call.self.layout), *args, **kwargs)
            return chosen.outputs[0].cut(whole).clone()

        return draw

    return unread(call, meta=True, kernel=kernel)


@rule("native_dropout")
def _dropout(call: Call) -> Signature:
    def kernel(op: Callable, chosen: Chosen) -> Callable:
        layout = chosen.inputs[call.input]

        def drop(local: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
            mask = layout.cut(op(_whole_like(local, layout), p, train)[1]).clone()
            scale = 1.0 if train is False or p == 1 else 1 / (1 - p)
            return torch.ops.aten.native_dropout_backward(local, mask, scale), mask

        return drop

    return elementwise(call, kernel=kernel)
