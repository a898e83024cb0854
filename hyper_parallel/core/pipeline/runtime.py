"""Run one rank's program for one step. Every schedule goes through here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from hyper_parallel.core.pipeline.actions import Action, B, F, Message, W
from hyper_parallel.core.pipeline.backward import (
    Entrance,
    Seed,
    backward_from,
    input_half,
    separate_gradients,
)
from hyper_parallel.core.pipeline.layers import call_arguments
from hyper_parallel.core.pipeline.mailroom import Mailroom
from hyper_parallel.core.pipeline.microbatch import map_leaves
from hyper_parallel.core.pipeline.packet import Packet, Refusal, flatten, unflatten
from hyper_parallel.core.pipeline.stage import PipelineStage


@dataclass
class Batch:
    """This rank's inputs, one entry for each microbatch."""

    args: Sequence[tuple[Any, ...]] = ()
    kwargs: Sequence[dict[str, Any]] = ()
    targets: Sequence[Any] = ()
    breaks: set[int] = field(default_factory=set)
    loss_weight: float = 1
    refusal: Refusal | None = None


class Tape(NamedTuple):
    """What a forward leaves for its backward. Holding edges, not outputs, lets those be freed."""

    outputs: list[GradientEdge]
    entrance: Node | None
    input_grads: list[Tensor | None]


class Step:
    def __init__(
        self,
        stages: Mapping[int, PipelineStage],
        mail: Mailroom,
        batch: Batch,
        loss_fn: Callable[[Any, Any], Tensor] | None,
        keeps_outputs: bool,
    ) -> None:
        self.stages, self.mail, self.batch = stages, mail, batch
        self.loss_fn, self.keeps_outputs = loss_fn, keeps_outputs
        self.refusal = batch.refusal
        self.outputs: dict[int, Any] = {}
        self.losses: dict[int, Tensor] = {}
        self._anchor = torch.zeros((), requires_grad=True)
        self._tapes: dict[tuple[int, int], Tape | Refusal] = {}
        self._has_gradients: set[int] = set()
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
            self._pass_on(self._forward(stage, microbatch), Message(index, index + 1, microbatch))
        elif kind is not W:
            gradients = self._backward(stage, microbatch, is_whole=kind is B)
            self._pass_on(gradients, Message(index, index - 1, microbatch))
        elif weight_half := self._weight_halves.pop((index, microbatch), None):
            weight_half()
        if kind in (B, W) and index not in self._has_gradients:
            self._has_gradients.add(index)
            separate_gradients(stage.submod.parameters())

    def _pass_on(self, result: Packet | Refusal, message: Message) -> None:
        if isinstance(result, Refusal):
            self.refusal = self.refusal or result
        if message.target in self.mail.home:
            self.mail.put(message, result)

    def _forward(self, stage: PipelineStage, microbatch: int) -> Packet | Refusal:
        index = stage.stage_index
        received = None if stage.is_first else self.mail.take(Message(index - 1, index, microbatch))
        if isinstance(received, Refusal):
            self._tapes[index, microbatch] = received
            return received
        if self.batch.refusal:
            self._tapes[index, microbatch] = self.batch.refusal
            return self.batch.refusal

        entrance, box = None, []
        if received is None:
            args = self.batch.args[microbatch]
        else:
            leaves, differentiable, skeleton = received
            if differentiable:
                box = [leaves[position] for position in differentiable]
                attached = Entrance.apply(self._anchor, box)
                entrance = attached[0].grad_fn
                for position, tensor in zip(differentiable, attached, strict=True):
                    leaves[position] = tensor
            args = unflatten(leaves, skeleton)
        output = stage.submod(*args, **stage.keywords.select(args, self.batch.kwargs[microbatch]))

        if stage.is_last:
            leaves, skeleton = self._finish(output, microbatch), None
        else:
            leaves, skeleton = flatten(call_arguments(output), index)
        positions, edges = [], []
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                if leaf.requires_grad and torch.is_grad_enabled():
                    positions.append(position)
                    edges.append(get_gradient_edge(leaf))
                leaves[position] = leaf.detach()
        self._tapes[index, microbatch] = Tape(edges, entrance, box)
        return Packet(leaves, tuple(positions), skeleton)

    def _finish(self, output: Any, microbatch: int) -> list[Any]:
        """Record the last stage's output and loss, and return what backward starts from."""
        if self.keeps_outputs:
            self.outputs[microbatch] = map_leaves(_detach, output)
        if self.loss_fn is None:
            return []
        loss = self.loss_fn(output, self.batch.targets[microbatch])
        if not isinstance(loss, Tensor) or (torch.is_grad_enabled() and loss.numel() != 1):
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ValueError(f"loss_fn must return a tensor with one element, but gave {found}")
        self.losses[microbatch] = loss.detach().clone()  # mse_loss's holds its unreduced storage
        return [loss]

    def _backward(self, stage: PipelineStage, microbatch: int, is_whole: bool) -> Packet | Refusal:
        index = stage.stage_index
        tape = self._tapes.pop((index, microbatch))
        received = None if stage.is_last else self.mail.take(Message(index + 1, index, microbatch))
        if isinstance(tape, Refusal):
            return tape
        if isinstance(received, Refusal):
            return received
        if received is None:
            grads = [torch.full_like(self.losses[microbatch], self.batch.loss_weight)]
        else:
            grads = received.leaves
        seeds: list[Seed] = [
            (edge, grad)
            for edge, grad in zip(tape.outputs, grads, strict=False)
            if grad is not None
        ]
        if is_whole:
            backward_from(seeds)
        else:
            self._weight_halves[index, microbatch] = input_half(seeds, tape.entrance, self._anchor)
        # Autograd may have made the same memory a weight's `.grad`, which is added to in place.
        input_grads = [None if grad is None else grad.clone() for grad in tape.input_grads]
        tape.input_grads.clear()  # the graph, which the weight half keeps, refers to this list
        return Packet(input_grads)


def _detach(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf
