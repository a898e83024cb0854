"""A small model, and the single process that every pipeline must match."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils._python_dispatch import _disable_current_modes as unwatched

from hyper_parallel.core import pipeline
from hyper_parallel.core.pipeline import PipelineStage, split_layers
from hyper_parallel.core.pipeline.actions import Action, B, F

WIDTH = 6
STAGES_PER_RANK = {
    pipeline.ScheduleGPipe: 1,
    pipeline.Schedule1F1B: 1,
    pipeline.ScheduleLoopedBFS: 2,
    pipeline.ScheduleInterleaved1F1B: 2,
    pipeline.ScheduleInterleavedZeroBubble: 2,
    pipeline.ScheduleZBVZeroBubble: 2,
    pipeline.ScheduleDualPipeV: 2,
}
every_schedule = pytest.mark.parametrize("kind", STAGES_PER_RANK)
whole_and_split = pytest.mark.parametrize(
    "kind", [pipeline.Schedule1F1B, pipeline.ScheduleZBVZeroBubble]
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Apply(nn.Module):
    """A layer that calls `function(linear, *args)`."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(WIDTH, WIDTH), function

    def forward(self, *args):
        return self.function(self.linear, *args)


def blocks(count):
    return [Block() for _ in range(count)]


def tied_blocks(count, *users):
    """The last block, and those at `users`, have the first one's weight."""
    layers = blocks(count)
    for position in (*users, -1):
        layers[position].linear.weight = layers[0].linear.weight
    return layers


def data(world, rows=8, *middle):
    return torch.randn(2, rows, *middle, WIDTH, device=world.device).unbind()


def random_plan(random, ranks, stages, microbatches):
    """Any placement, and any order that respects the data."""
    home = [*range(ranks), *random.choices(range(ranks), k=stages - ranks)]
    random.shuffle(home)
    journey = [(F, s) for s in range(len(home))] + [(B, s) for s in reversed(range(len(home)))]
    journeys = [iter(journey) for _ in range(microbatches)]
    turns = list(range(microbatches)) * len(journey)
    random.shuffle(turns)
    plan = [[] for _ in range(ranks)]
    for microbatch in turns:
        kind, stage = next(journeys[microbatch])
        plan[home[stage]].append(Action(kind, stage, microbatch))
    return plan


def run_layers(layers, *args):
    for layer in layers:
        output = layer(*args)
        args = output if isinstance(output, tuple) else (output,)
    return output


def assert_same_gradients(reference, module):
    expected, found = dict(reference.named_parameters(remove_duplicate=False)), {}
    for name, weight in module.named_parameters():
        grad = weight.grad.full_tensor() if hasattr(weight.grad, "full_tensor") else weight.grad
        found[name] = None if grad is None else grad.clone()  # the sanitizer sees this read
    with unwatched():
        torch.testing.assert_close(found, {name: expected[name].grad for name in found})


class Case:
    """`layers` as a pipeline under schedule `kind`, beside a copy that runs in one process."""

    def __init__(
        self,
        world,
        kind,
        layers,
        microbatches=4,
        loss_fn=mse_loss,
        *,
        group=None,
        chunks=None,
        prepare=lambda part: part,
        **options,
    ):
        self.microbatches, self.loss_fn = microbatches, loss_fn
        model = nn.Sequential(*layers).to(world.device)
        with unwatched():
            self.reference = copy.deepcopy(model)
        rank, ranks = (group.rank(), group.size()) if group else (world.rank, world.size)
        count = ranks * (chunks or STAGES_PER_RANK[kind])
        parts = split_layers(model, count)
        self.stages = [
            PipelineStage(prepare(parts[index]), index, count, world.device, group)
            for index in kind.stage_indices(rank, ranks, count)
        ]
        self.is_last = self.stages[-1].is_last
        self.schedule = kind(self.stages, microbatches, loss_fn, **options)

    def reference_step(self, x, target, weight=1):
        with unwatched():  # the sanitizer would spend most of its time here
            pairs = zip(*(t.tensor_split(self.microbatches) for t in (x, target)), strict=True)
            losses = [self.loss_fn(run_layers(self.reference, a), b) for a, b in pairs]
            (torch.stack(losses).mean() * weight).backward()
        return losses

    def check_gradients(self):
        assert_same_gradients(self.reference, self.schedule.module)

    def check_step(self, x, target):
        expected, losses = self.reference_step(x, target), []
        inputs = [x] if self.stages[0].is_first else []
        output = self.schedule.step(*inputs, target=target if self.is_last else None, losses=losses)
        with unwatched():
            torch.testing.assert_close(losses, expected if self.is_last else [])
        self.check_gradients()
        return output
