"""Run one rank's program for one step. Every schedule goes through here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from hyper_parallel.core.pipeline.actions import Action, B, F, I, W
from hyper_parallel.core.pipeline.backward import (
    Seed,
    backward_from,
    enter,
    input_half,
    separate_gradients,
)
from hyper_parallel.core.pipeline.layers import call_arguments
from hyper_parallel.core.pipeline.mailroom import Mailroom
from hyper_parallel.core.pipeline.microbatch import map_leaves
from hyper_parallel.core.pipeline.packet import Packet, Refusal, Result, flatten, unflatten
from hyper_parallel.core.pipeline.stage import PipelineStage


@dataclass
class Batch:
    """This rank's inputs, one entry for each microbatch."""

    args: Sequence[tuple[Any, ...]] = ()
    kwargs: Sequence[dict[str, Any]] = ()
    targets: Sequence[Any] = ()
    breaks: set[int] = field(default_factory=set)
    loss_fn: Callable[[Any, Any], Tensor] | None = None
    loss_weight: float = 1
    keeps_losses: bool = False
    keeps_outputs: bool = False
    refusal: Refusal | None = None


@dataclass
class Tape:
    """What a forward leaves for its backward. Holding edges, not outputs, lets those be freed."""

    outputs: list[GradientEdge]
    output_grads: list[Tensor]  # on the last stage; the others are sent theirs
    input_grads: list[Tensor | None]
    entrance: Node | None = None


class Step:
    def __init__(self, stages: Mapping[int, PipelineStage], mail: Mailroom, batch: Batch) -> None:
        self.stages, self.mail, self.batch = stages, mail, batch
        self.refusal = batch.refusal
        self.outputs: dict[int, Any] = {}
        self.losses: dict[int, Tensor] = {}
        self._anchor = torch.zeros((), requires_grad=True)
        self._tapes: dict[tuple[int, int], Tape | Refusal] = {}
        self._without_gradient: dict[int, list[Tensor]] = {}
        self._weight_halves: dict[tuple[int, int], Callable[[], None]] = {}

    def run(self, on_finish: Callable[[int], None]) -> None:
        """`on_finish(stage)` is called once a stage's last action is done and its result sent."""
        program = self.mail.program
        last = {entry.stage: entry for entry in program if isinstance(entry, Action)}
        finished: list[int] = []
        for entry in program:
            if not isinstance(entry, Action):
                self.mail.transfer(entry)
                continue
            if finished:
                on_finish(finished.pop())
            try:
                self._compute(entry)
            except Exception as error:
                note = f"in pipeline stage {entry.stage}, microbatch {entry.microbatch}"
                vars(error).setdefault("__notes__", []).append(note)  # add_note, before 3.11 too
                raise
            if entry is last[entry.stage]:
                finished.append(entry.stage)
        on_finish(finished.pop())

    def _compute(self, action: Action) -> None:
        kind, index, microbatch = action
        stage = self.stages[index]
        if kind is F:
            self._pass_on(self._forward(stage, microbatch), index, index + 1, microbatch)
            return
        if kind is not W:
            gradients = self._backward(stage, microbatch, is_whole=kind is B)
            self._pass_on(gradients, index, index - 1, microbatch)
        elif weight_half := self._weight_halves.pop((index, microbatch), None):
            weight_half()
        if kind is not I:
            self._separate_new_gradients(stage)

    def _separate_new_gradients(self, stage: PipelineStage) -> None:
        waiting = self._without_gradient.get(stage.stage_index)
        if waiting is None or (waiting and any(weight.grad is not None for weight in waiting)):
            weights: list[Tensor] = [w for w in stage.parameters() if w.requires_grad]
            separate_gradients(weights)
            self._without_gradient[stage.stage_index] = [w for w in weights if w.grad is None]

    def _pass_on(self, result: Result | None, source: int, target: int, microbatch: int) -> None:
        if isinstance(result, Refusal):
            self.refusal = self.refusal or result
        if result is not None and target in self.mail.home:
            self.mail.put(source, target, microbatch, result)

    def _forward(self, stage: PipelineStage, microbatch: int) -> Result | None:
        index = stage.stage_index
        received = None if stage.is_first else self.mail.take(index - 1, index, microbatch)
        if refusal := received if isinstance(received, Refusal) else self.batch.refusal:
            self._tapes[index, microbatch] = refusal
            return refusal

        tape = self._tapes[index, microbatch] = Tape([], [], [])
        if isinstance(received, Packet):
            leaves, differentiable, skeleton = received
            if differentiable:
                tape.input_grads += [leaves[position] for position in differentiable]
                attached = enter(self._anchor, tape.input_grads)
                tape.entrance = attached[0].grad_fn
                for position, tensor in zip(differentiable, attached, strict=True):
                    leaves[position] = tensor
            args = unflatten(leaves, skeleton)
        else:
            args = self.batch.args[microbatch]
        output = stage.submod(*args, **stage.keywords.select(args, self.batch.kwargs[microbatch]))
        if stage.is_last:
            self._finish(output, microbatch, tape)
            return None

        leaves, skeleton = flatten(call_arguments(output), index)
        positions = []
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                if leaf.requires_grad and torch.is_grad_enabled():
                    positions.append(position)
                    tape.outputs.append(get_gradient_edge(leaf))
                leaves[position] = leaf.detach()
        return Packet(leaves, tuple(positions), skeleton)

    def _finish(self, output: Any, microbatch: int, tape: Tape) -> None:
        """Record the last stage's output and loss, and where backward starts."""
        batch = self.batch
        if batch.keeps_outputs:
            self.outputs[microbatch] = map_leaves(_detach, output)
        if batch.loss_fn is None:
            return
        loss = batch.loss_fn(output, batch.targets[microbatch])
        if not isinstance(loss, Tensor) or (torch.is_grad_enabled() and loss.numel() != 1):
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ValueError(f"loss_fn must return a tensor with one element, but gave {found}")
        if batch.keeps_losses:
            self.losses[microbatch] = loss.detach().clone()  # mse_loss's is a view of a large one
        if loss.requires_grad and torch.is_grad_enabled():
            tape.outputs.append(get_gradient_edge(loss))
            tape.output_grads.append(torch.full_like(loss, batch.loss_weight))

    def _backward(self, stage: PipelineStage, microbatch: int, is_whole: bool) -> Result | None:
        index = stage.stage_index
        tape = self._tapes.pop((index, microbatch))
        received = None if stage.is_last else self.mail.take(index + 1, index, microbatch)
        if isinstance(tape, Refusal):
            return tape
        if isinstance(received, Refusal):
            return received
        grads = tape.output_grads if received is None else received.leaves
        seeds: list[Seed] = [
            (edge, grad) for edge, grad in zip(tape.outputs, grads, strict=True) if grad is not None
        ]
        if is_whole:
            backward_from(seeds)
        else:
            self._weight_halves[index, microbatch] = input_half(seeds, tape.entrance, self._anchor)
        if stage.is_first:
            return None
        # Autograd may have made the same memory a weight's `.grad`, which is added to in place.
        input_grads = [None if grad is None else grad.clone() for grad in tape.input_grads]
        tape.input_grads.clear()  # the graph, which the weight half keeps, refers to this list
        return Packet(input_grads)


def _detach(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf
