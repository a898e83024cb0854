"""Every schedule gives one process's gradients, with the sanitizer watching."""

import random

import pytest
import torch
from torch import nn

from hyper_parallel.core import pipeline
from hyper_parallel.core.pipeline import Action, Kind, PipelineSchedule
from hyper_parallel.testing import CommMode, run_ranks
from tests.core.pipeline.helpers import (
    STAGES_PER_RANK,
    WIDTH,
    Apply,
    Case,
    blocks,
    data,
    every_schedule,
    random_plan,
    tied_blocks,
    whole_and_split,
)


@every_schedule
@pytest.mark.ranks(1, 2, 3, sanitize=True)
def test_stages_of_several_modules_and_a_batch_that_does_not_divide(world, kind):
    case = Case(world, kind, blocks(world.size * STAGES_PER_RANK[kind] + 2), microbatches=6)
    x, target = data(world, 14)
    output = case.check_step(x, target)
    torch.testing.assert_close(output, case.reference(x) if case.is_last else None)


@every_schedule
@pytest.mark.ranks(3, sanitize=True)
def test_fewer_microbatches_than_stages(world, kind):
    for microbatches in (1, 2):
        Case(world, kind, blocks(6), microbatches).check_step(*data(world, 3))


@pytest.mark.parametrize("kind", list(STAGES_PER_RANK)[2:5])
@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.ranks(2, sanitize=True)
def test_other_numbers_of_stages_on_a_rank(world, kind, chunks):
    Case(world, kind, blocks(6), microbatches=5, chunks=chunks).check_step(*data(world))


@every_schedule
@pytest.mark.ranks(2, sanitize=True)
def test_two_steps_give_twice_the_gradient(world, kind):
    case, (x, target) = Case(world, kind, blocks(4), microbatches=8), data(world)
    case.reference_step(x, target, weight=2)
    for _ in range(2):
        case.schedule.step(x, target=target)
    case.check_gradients()


@pytest.mark.parametrize(
    ("kind", "frozen"),
    [(kind, (0, 1)) for kind in STAGES_PER_RANK]
    + [(pipeline.ScheduleZBVZeroBubble, frozen) for frozen in [(0,), (0, 1, 2), (1, 3)]],
)
@pytest.mark.ranks(2, sanitize=True)
def test_frozen_stages(world, kind, frozen):
    layers = blocks(4)
    for position in frozen:
        layers[position].requires_grad_(False)
    Case(world, kind, layers).check_step(*data(world))


@every_schedule
@pytest.mark.ranks(1, 2, sanitize=True)
def test_tied_weights_over_two_steps(world, kind):
    """The ends share a rank under a V and not round a ring; layers 0, 1 and 3 mix both."""
    layers = tied_blocks(4)
    layers[3].norm = layers[1].norm = layers[0].norm
    case = Case(world, kind, layers)
    for _ in range(2):
        case.check_step(*data(world))


@pytest.mark.ranks(2, sanitize=True)
def test_a_sparse_embedding_tied_to_the_head(world):
    embedding, head = nn.Embedding(WIDTH, WIDTH, sparse=True), nn.Linear(WIDTH, WIDTH)
    head.weight = embedding.weight
    tokens, (_, target) = torch.randint(WIDTH, (8,), device=world.device), data(world)
    Case(world, pipeline.Schedule1F1B, [embedding, head]).check_step(tokens, target)


@pytest.mark.ranks(3, sanitize=True)
def test_tied_copies_start_and_stay_bit_identical(world):
    torch.manual_seed(world.rank)
    layer = nn.Linear(WIDTH, WIDTH, device=world.device)
    pipeline.tie_weight(layer, "weight", key="shared")
    stage = pipeline.PipelineStage(layer, world.rank, 3)
    x, target = data(world)
    pipeline.Schedule1F1B(stage, 4, nn.MSELoss()).step(x, target=target)
    own = torch.stack([layer.weight.detach(), layer.weight.grad])
    copies = [torch.empty_like(own) for _ in range(3)]
    torch.distributed.all_gather(copies, own)
    assert all(torch.equal(own, other) for other in copies)
    assert getattr(layer.weight, "is_tied_copy", False) == (world.rank > 0)


@whole_and_split
@pytest.mark.ranks(1, 2, sanitize=True)
def test_weight_gradients_alias_neither_each_other_nor_one_in_flight(world, kind):
    layers = [Apply(lambda linear, x: x + linear.weight[None]) for _ in range(8)]
    Case(world, kind, layers).check_step(*data(world, 4, WIDTH))


@whole_and_split
@pytest.mark.ranks(2)
def test_weights_that_a_later_microbatch_is_the_first_to_use(world, kind):
    def from_the_second_on(linear, x):
        linear.calls = getattr(linear, "calls", 0) + 1
        return x + linear.bias[None] + linear.other[None] if linear.calls > 1 else x

    layers = [Apply(from_the_second_on) for _ in range(4)]
    for layer in layers:
        layer.linear.other = nn.Parameter(torch.ones(WIDTH))
    layers[0].register_forward_pre_hook(lambda layer, args: args[0] @ layer.linear.weight)
    Case(world, kind, layers).check_step(*data(world, 4))


@every_schedule
@pytest.mark.ranks(2)
def test_traffic_is_one_message_a_microbatch_and_only_between_ranks(world, kind):
    is_v = kind in (pipeline.ScheduleZBVZeroBubble, pipeline.ScheduleDualPipeV)
    crossings = 2 if is_v else 2 * STAGES_PER_RANK[kind] - 1
    x, target = data(world)
    for depth in (1, 3):
        case = Case(world, kind, blocks(2 * STAGES_PER_RANK[kind] * depth))
        assert all(stage.inner_depth == depth for stage in case.stages)
        for headers in (1, 0):
            with CommMode() as comm:
                case.schedule.step(x, target=target)
            count, nbytes = crossings * (4 + headers), crossings * (x.nbytes + 512 * headers)
            comm.assert_counts(send=count, recv=count)
            comm.assert_bytes(send=nbytes, recv=nbytes)


@pytest.mark.ranks(1)
def test_one_rank_never_communicates(world):
    with CommMode() as comm:
        Case(world, pipeline.ScheduleInterleaved1F1B, blocks(4), chunks=4).check_step(*data(world))
    comm.assert_counts()


@pytest.mark.ranks(2)
def test_the_runtime_runs_the_halves_where_the_plan_has_them(world):
    case, seen = Case(world, pipeline.ScheduleZBVZeroBubble, blocks(4)), []
    for stage in case.stages:
        (layer,) = stage.layers.values()
        index = stage.stage_index

        def on_forward(_, args, index=index):
            seen.append((Kind.FORWARD, index))
            if index:
                args[0].register_hook(lambda _: seen.append((Kind.INPUT_GRAD, index)))

        layer.register_forward_pre_hook(on_forward)
        layer.linear.weight.register_hook(lambda _, i=index: seen.append((Kind.WEIGHT_GRAD, i)))
    case.check_step(*data(world))
    planned = [action[:2] for action in case.schedule.plan[world.rank]]
    assert seen == [step for step in planned if step != (Kind.INPUT_GRAD, 0)]


@pytest.mark.ranks(2, sanitize=True)
def test_a_users_schedule_with_its_own_placement_and_order(world):
    class LastFirst(PipelineSchedule):
        @staticmethod
        def planner(ranks, stages, microbatches):
            order = range(microbatches)[::-1]
            return [
                [Action(Kind.FORWARD, s, m) for m in order for s in own]
                + [Action(Kind(k), s, m) for k in "IW" for m in order[::-1] for s in own[::-1]]
                for own in ([3], [0, 1, 2])
            ]

    Case(world, LastFirst, blocks(4), chunks=2).check_step(*data(world, 7))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.ranks(3)
def test_random_plans_run_while_the_batch_changes(world, seed):
    class Random(PipelineSchedule):
        @staticmethod
        def planner(*sizes):
            return random_plan(random.Random(seed), *sizes)

    case = Case(world, Random, blocks(6), chunks=2)
    for rows in (6, 6, 7, 12):
        case.check_step(*data(world, rows))


def test_receives_pass_sends_on_a_backend_where_nothing_blocks():
    def train(world):
        case = Case(world, pipeline.ScheduleInterleaved1F1B, blocks(4), microbatches=6)
        for rows in (7, 7, 12):
            case.check_step(*data(world, rows))

    run_ranks(train, 2, target="gloo")


@pytest.mark.ranks(2)
def test_live_activations_follow_the_schedule(world):
    def peak(kind, microbatches):
        layers = [nn.Sequential(nn.PReLU(), nn.Tanh(), nn.Tanh()) for _ in range(2)]
        case, (x, target) = Case(world, kind, layers, microbatches), data(world, microbatches, 2048)
        with world.memory() as memory:
            case.schedule.step(x, target=target, return_outputs=False)
        return memory.peak_bytes

    assert peak(pipeline.Schedule1F1B, 16) < 1.05 * peak(pipeline.Schedule1F1B, 6)
    assert peak(pipeline.ScheduleGPipe, 16) > 2 * peak(pipeline.Schedule1F1B, 16)
