"""The schedules that users step."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor

from hyper_parallel.core._torch import group_device
from hyper_parallel.core.pipeline import draw, planners
from hyper_parallel.core.pipeline.actions import F, Plan, Planner, ScheduleError, stage_ranks
from hyper_parallel.core.pipeline.agreement import (
    Claim,
    check_placement,
    gather_claims,
    settle_ties,
)
from hyper_parallel.core.pipeline.layers import Keywords, Layers, labelled_ties
from hyper_parallel.core.pipeline.loose_ends import held_ends
from hyper_parallel.core.pipeline.mailroom import Mailroom
from hyper_parallel.core.pipeline.microbatch import Splitter, merge
from hyper_parallel.core.pipeline.packet import Refusal
from hyper_parallel.core.pipeline.port import Port
from hyper_parallel.core.pipeline.program import Program, lower
from hyper_parallel.core.pipeline.replicas import reducing_once
from hyper_parallel.core.pipeline.runtime import Batch, Step
from hyper_parallel.core.pipeline.simulator import Timeline, simulate
from hyper_parallel.core.pipeline.stage import PipelineStage
from hyper_parallel.core.pipeline.tied import TiedWeights
from hyper_parallel.core.pipeline.verifier import verify
from hyper_parallel.core.shards import is_distributed


class PipelineSchedule:
    """Runs this rank's stages by the plan of `planner`, which a subclass sets.

    All ranks of the pipeline group construct it together. `stage` and `stages` are torch's names
    for the first argument.
    """

    planner: ClassVar[Planner]

    def __init__(
        self,
        stage_or_stages: PipelineStage | Iterable[PipelineStage] | None = None,
        n_microbatches: int | None = None,
        loss_fn: Callable[..., Tensor] | None = None,
        args_chunk_spec: Sequence[Any] | None = None,
        kwargs_chunk_spec: Mapping[str, Any] | None = None,
        output_merge_spec: Any = None,
        scale_grads: bool = True,
        *,
        dynamic_shapes: bool = False,
        stage: PipelineStage | None = None,
        stages: Iterable[PipelineStage] | None = None,
    ) -> None:
        self.stages = _as_stages(stage_or_stages or stage or stages)
        self.loss_fn, self.scale_grads, self.dynamic_shapes = loss_fn, scale_grads, dynamic_shapes
        self.args_chunk_spec, self.kwargs_chunk_spec = args_chunk_spec, kwargs_chunk_spec
        self.output_merge_spec = output_merge_spec or 0
        layers = {name: layer for s in self.stages for name, layer in s.layers.items()}
        self.module = Layers(layers)
        """All of this rank's layers, under their names in the whole model."""

        first = self.stages[0]
        self._rank, ranks = first.group_rank, first.group_size
        settings = {
            "the schedule": type(self).__name__,
            "num_stages": sorted({s.num_stages for s in self.stages}),
            "n_microbatches": n_microbatches,
            "dynamic_shapes": dynamic_shapes,
        }
        labelled, held = labelled_ties(self.module), held_ends(layers)
        own = Claim(
            settings,
            stages=[s.stage_index for s in self.stages],
            has_loss=loss_fn is not None,
            keywords=[Keywords(layer) for layer in layers.values()],
            ties=set(labelled),
            ends=[ends for ends, _ in held],
        )
        self._claims = gather_claims(own, first.group, ranks)
        if settings["num_stages"] != [first.num_stages]:
            raise ScheduleError(f"the stages disagree on num_stages: {settings['num_stages']}")
        if not isinstance(n_microbatches, int) or n_microbatches < 1:
            raise ValueError(f"n_microbatches must be a positive integer, not {n_microbatches!r}")
        self.n_microbatches = n_microbatches

        self.plan: Plan = type(self).planner(ranks, first.num_stages, n_microbatches)
        if len(self.plan) != ranks:
            raise ScheduleError(f"the plan has actions for {len(self.plan)} ranks, not {ranks}")
        self._training_program = verify(self.plan, first.num_stages, n_microbatches)[self._rank]
        self._home = stage_ranks(self.plan)
        check_placement(self._claims, self._home)

        self._ties = settle_ties(self._claims, labelled, held)
        self._mailrooms: dict[bool, Mailroom] = {}

    @classmethod
    def stage_indices(cls, rank: int, ranks: int, num_stages: int) -> list[int]:
        """The stages that this schedule puts on `rank` of a pipeline group of `ranks`."""
        return sorted({action.stage for action in cls.planner(ranks, num_stages, 1)[rank]})

    def step(
        self,
        *args: Any,
        target: Any = None,
        losses: list[Tensor] | None = None,
        return_outputs: bool = True,
        loss_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Add the gradient of the microbatches' mean loss to `.grad`.

        The first stage reads `args`, every stage reads `kwargs`, and the last reads `target`,
        fills `losses` and returns the merged output. With no `loss_fn`, this is `eval`.
        """
        trains = any(claim.has_loss for claim in self._claims)
        return self._run(trains, args, kwargs, target, losses, return_outputs, loss_kwargs)

    def eval(
        self,
        *args: Any,
        target: Any = None,
        losses: list[Tensor] | None = None,
        return_outputs: bool = True,
        loss_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run the forwards alone, without gradients. `target` is optional."""
        return self._run(False, args, kwargs, target, losses, return_outputs, loss_kwargs)

    def simulate(self, **costs: float) -> Timeline:
        return simulate(self.plan, **costs)

    def to_text(self) -> str:
        return draw.to_text(self.plan)

    def to_svg(self) -> str:
        return draw.to_svg(self.plan, type(self).__name__)

    def _run(
        self,
        trains: bool,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        target: Any,
        losses: list[Tensor] | None,
        return_outputs: bool,
        loss_kwargs: Mapping[str, Any] | None,
    ) -> Any:
        splitter = Splitter(self.n_microbatches)
        try:
            self._check_call(trains, args, kwargs, target, losses)
            batch = self._split(splitter, args, kwargs, target)
        except ValueError as error:
            # Go through the step all the same: the other ranks learn of it from the messages.
            batch = Batch(refusal=Refusal(f"pipeline rank {self._rank}: {error}"))
        if self.loss_fn is not None and target is not None:
            batch.loss_fn = functools.partial(self.loss_fn, **(loss_kwargs or {}))
        batch.keeps_losses, batch.keeps_outputs = losses is not None, return_outputs
        stages = {stage.stage_index: stage for stage in self.stages}
        mail = self._mailroom(trains)
        mail.begin_step(batch.breaks)
        step = Step(stages, mail, batch)

        self._tied.align()
        with (
            torch.set_grad_enabled(trains),
            self._tied.summing() if trains and self._tied.sites else nullcontext(),
            reducing_once({i: stage.submod for i, stage in stages.items()}, trains) as holds,
        ):
            step.run(on_finish=lambda index: holds[index].release())
            if step.refusal:
                raise ValueError(step.refusal.reason)
        splitter.backward()

        if not self.stages[-1].is_last:
            return None
        if losses is not None:
            losses[:] = [loss for _, loss in sorted(step.losses.items())]
        if not return_outputs:
            return None
        return merge([step.outputs[i] for i in range(self.n_microbatches)], self.output_merge_spec)

    def _check_call(
        self, trains: bool, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any, losses: Any
    ) -> None:
        if trains and not torch.is_grad_enabled():
            raise ValueError("step() needs gradients, but they are disabled; use eval() instead")
        for name in kwargs:
            if not any(name in taken for claim in self._claims for taken in claim.keywords):
                raise ValueError(f"no layer of any stage takes the keyword argument {name!r}")
        if self.stages[0].is_first and not args:
            layer = next(iter(self.stages[0].layers.values()))
            try:
                inspect.signature(layer.forward).bind(**Keywords(layer).select(args, kwargs))
            except TypeError as error:
                raise ValueError(f"the first stage needs the batch's inputs: {error}") from None
        if self.stages[-1].is_last:
            if losses is not None and not isinstance(losses, list):
                raise ValueError(f"losses must be a list, not a {type(losses).__name__}")
            if target is None and self.loss_fn is not None and (trains or losses is not None):
                raise ValueError("the last stage needs target= for its loss_fn, but got none")

    def _split(
        self, splitter: Splitter, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any
    ) -> Batch:
        batch = Batch(
            kwargs=splitter.split_kwargs(kwargs, self.kwargs_chunk_spec),
            breaks=set(range(self.n_microbatches)) if self.dynamic_shapes else splitter.breaks,
            loss_weight=1 / self.n_microbatches if self.scale_grads else 1,
        )
        if self.stages[0].is_first:
            batch.args = splitter.split_args(args, self.args_chunk_spec)
        if self.stages[-1].is_last and target is not None:
            batch.targets = splitter.split("target", target)
        return batch

    def _mailroom(self, trains: bool) -> Mailroom:
        # Dynamic shapes are not worth remembering: each wrong guess costs a decoy.
        if trains not in self._mailrooms or self.dynamic_shapes:
            program = self._training_program if trains else self._forward_program
            self._mailrooms[trains] = Mailroom(program, self._home, self._port)
        return self._mailrooms[trains]

    @functools.cached_property
    def _tied(self) -> TiedWeights:
        return TiedWeights(*self._ties, self._rank, self._port)

    @functools.cached_property
    def _forward_program(self) -> Program:
        return lower([[a for a in actions if a.kind is F] for actions in self.plan])[self._rank]

    @functools.cached_property
    def _port(self) -> Port:
        """Made at the first step, by when the parameters are sharded and on their device."""
        group = self.stages[0].group
        tensors: list[Any] = [*self.module.parameters(), *self.module.buffers()]
        meshes = [stage.mesh for stage in self.stages if stage.mesh is not None]
        meshes += [tensor.device_mesh for tensor in tensors if is_distributed(tensor)]
        devices = [stage.device for stage in self.stages if stage.device is not None]
        devices += [torch.device(mesh.device_type) for mesh in meshes]
        devices += [tensor.device for tensor in tensors]
        return Port(group, devices[0] if devices else group_device(group), [*dict.fromkeys(meshes)])


def _as_stages(given: Any) -> list[PipelineStage]:
    stages = list(given) if isinstance(given, Iterable) else [given]
    if not stages or not all(isinstance(stage, PipelineStage) for stage in stages):
        raise TypeError(f"a schedule needs a PipelineStage or a list of them, not {given!r}")
    if any(stage.group is not stages[0].group for stage in stages):
        raise ScheduleError("the stages of one schedule must have the same group")
    return sorted(stages, key=lambda stage: stage.stage_index)


class ScheduleGPipe(PipelineSchedule):
    """All forwards, then all backwards. Rank r holds stage r."""

    planner = planners.gpipe


class Schedule1F1B(PipelineSchedule):
    """GPipe's bubble, with at most one live microbatch for each stage. Rank r holds stage r."""

    planner = planners.one_f_one_b


class ScheduleLoopedBFS(PipelineSchedule):
    """GPipe round a ring. Rank r of p holds stages r, r + p, ..."""

    planner = planners.looped_bfs


class ScheduleInterleaved1F1B(PipelineSchedule):
    """1F1B round a ring. Rank r of p holds stages r, r + p, ..."""

    planner = planners.interleaved_1f1b


class ScheduleInterleavedZeroBubble(PipelineSchedule):
    """Interleaved 1F1B with a split backward. Rank r of p holds stages r, r + p, ..."""

    planner = planners.interleaved_zero_bubble


class ScheduleZBVZeroBubble(PipelineSchedule):
    """The smallest bubble. Rank r of p holds stages r and 2p - 1 - r."""

    planner = planners.zbv_zero_bubble


class ScheduleDualPipeV(PipelineSchedule):
    """DualPipe in a V. Rank r of p holds stages r and 2p - 1 - r."""

    planner = planners.dual_pipe_v
