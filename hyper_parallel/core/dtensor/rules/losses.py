"""Losses. A mean over shards weighs each by what it holds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..placements import REPLICATE, SUM
from ..route import move
from ..signature import Call, Chosen, Signature, labelled, rule
from .pointwise import elementwise
from .reduction import weighed

NONE, MEAN, TOTAL = range(3)


@rule("""
    mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits mse_loss_backward smooth_l1_loss_backward huber_loss_backward
    soft_margin_loss_backward binary_cross_entropy_backward
""")
def _elementwise_loss(call: Call) -> Signature | None:
    if call.self.shape != call.target.shape:
        return None

    def kernel(op: Callable, chosen: Chosen) -> Callable:
        dims = range(call.self.ndim) if call.reduction == MEAN else ()
        return weighed(op, chosen.inputs[call.self], dims)

    reduces = call.reduction != NONE and not call.name.endswith("backward")
    fields: dict[str, Any] = {"outputs": [[]], "reduce": SUM} if reduces else {}
    return elementwise(call, kernel=kernel, takes_empty=False, **fields)


def _samples(call: Call) -> tuple[dict[Any, list], list]:
    """Scores are (batch, classes, ...) and targets (batch, ...); the classes stay whole."""
    target = call.target.labels() if call.self.ndim > 1 else []
    return {call.self: [*target[:1], None, *target[1:]], call.target: target}, target


@rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(call: Call) -> Signature:
    inputs, target = _samples(call)
    if call.reduction == NONE:
        return labelled(call, inputs, [target, None])
    if call.reduction == TOTAL:
        return labelled(call, inputs, [[], []], reduce=SUM)

    # The divisor leaves out ignored targets, so the shapes do not give it: the ranks add it up.
    def kernel(op: Callable, chosen: Chosen) -> Callable:
        layout = chosen.inputs[call.self]
        placements = tuple(SUM if p.is_shard() else REPLICATE for p in layout.placements)
        terms = layout.grid.layout(placements, (2,))
        totals = terms.placed(layout.grid.replicated)

        def mean(scores: Tensor, target: Tensor, weight: Any, _: int, ignored: int) -> tuple:
            both = torch.stack(op(scores, target, weight, TOTAL, ignored))
            total, count = move(both, terms, totals).unbind()
            return total / count, count

        return mean

    return labelled(call, inputs, [None, None], kernel=kernel)


@rule("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(call: Call) -> Signature:
    inputs, target = _samples(call)
    if call.reduction == NONE:
        inputs[call.grad_output] = target
    return labelled(call, inputs, [inputs[call.self]])
