"""A mistake on one rank is a clear error, on every rank that would otherwise wait."""

import pytest
import torch
from torch.nn.functional import mse_loss

from hyper_parallel.core import pipeline
from hyper_parallel.core.pipeline import PipelineStage, Schedule1F1B, ScheduleError, planners
from hyper_parallel.testing import RankFailure, run_ranks
from tests.core.pipeline.helpers import Apply, Block, Case, blocks, data, every_schedule


@pytest.mark.parametrize(
    ("kind", "indices", "count", "message"),
    [
        (Schedule1F1B, [[0], [0]], 2, r"rank 1 must hold stage_index \[1\], but holds \[0\]"),
        (Schedule1F1B, [[1], [0]], 2, r"rank 0 must hold stage_index \[0\]"),
        (Schedule1F1B, [[0], [1]], 3, "need num_stages=2, not 3"),
        (pipeline.ScheduleZBVZeroBubble, [[0, 2], [1, 3]], 4, r"stage_index \[0, 3\]"),
        (pipeline.ScheduleLoopedBFS, [[0, 2], [1]], 4, r"stage_index \[1, 3\], but holds \[1\]"),
    ],
)
@pytest.mark.ranks(2)
def test_wrong_stage_numbering(world, kind, indices, count, message):
    stages = [PipelineStage(Block(), index, count) for index in indices[world.rank]]
    with pytest.raises(ScheduleError, match=message):
        kind(stages, 4, mse_loss)


@pytest.mark.ranks(2)
def test_ranks_that_disagree(world):
    stage = PipelineStage(Block(), world.rank, 2)
    with pytest.raises(ScheduleError, match="n_microbatches: rank 0 has 4, rank 1 has 5"):
        Schedule1F1B(stage, 4 + world.rank)
    with pytest.raises(ScheduleError, match="disagree on the schedule"):
        (Schedule1F1B, pipeline.ScheduleGPipe)[world.rank](stage, 4)
    with pytest.raises(ScheduleError, match="disagree on num_stages"):
        Schedule1F1B(PipelineStage(Block(), world.rank, 2 + world.rank), 4)
    with pytest.raises(ScheduleError, match=r"rank 1 holds the last stage, but .* no loss_fn"):
        Schedule1F1B(stage, 4, None if world.rank else mse_loss)
    other = PipelineStage(Block(), world.rank, 2, group=torch.distributed.new_group())
    with pytest.raises(ScheduleError, match="the same group"):
        pipeline.ScheduleLoopedBFS([stage, other], 4)


@every_schedule
@pytest.mark.ranks(3)
def test_a_missing_target_stops_every_rank_and_spoils_nothing(world, kind):
    layers = blocks(6)
    layers[-1].linear = layers[0].linear
    case, (x, target) = Case(world, kind, layers), data(world)
    case.check_step(x, target)
    with pytest.raises(ValueError, match="the last stage needs target="):
        case.schedule.step(x)
    case.check_step(x, target)


@pytest.mark.ranks(2)
def test_other_bad_calls_stop_every_rank(world):
    case, (x, target) = Case(world, Schedule1F1B, blocks(2)), data(world)
    step = case.schedule.step
    with pytest.raises(ValueError, match="rank 0: the first stage needs the batch's inputs"):
        step(target=target)
    with pytest.raises(ValueError, match=r"argument 0 has shape \(3, 6\).* 4 microbatches"):
        step(x[:3], target=target)
    with pytest.raises(ValueError, match="takes the keyword argument 'targets'"):
        step(x, targets=target)
    with pytest.raises(ValueError, match="losses must be a list"):
        step(x, target=target, losses=())
    with pytest.raises(ValueError, match="use eval"), torch.set_grad_enabled(world.rank == 0):
        step(x, target=target)
    case.check_step(x, target)


def test_unannounced_change_of_shape():
    def train(world):
        layers = [Apply(lambda linear, x: x[x[:, 0] > 0]), Block()]
        x, target = data(world)
        x[:, 0] = torch.arange(8) - 2
        Case(world, Schedule1F1B, layers, 2, lambda y, _: y.sum()).schedule.step(x, target=target)

    with pytest.raises(RankFailure, match=r"float32\[4, 6\].*float32\[1, 6\].*dynamic_shapes"):
        run_ranks(train, 2)


def test_bad_construction():
    stage = PipelineStage(Block(), 0, 1)
    with pytest.raises(TypeError, match="needs a PipelineStage"):
        Schedule1F1B(Block(), 2)
    with pytest.raises(ValueError, match="n_microbatches must be a positive integer, not 0"):
        Schedule1F1B(stage, 0)
    with pytest.raises(ScheduleError, match=r"disagree on num_stages: \[1, 2\]"):
        pipeline.ScheduleLoopedBFS([stage, PipelineStage(Block(), 1, 2)], 2)
    with pytest.raises(ValueError, match="args_chunk_spec has 2 entries for 1 arguments"):
        Schedule1F1B(stage, 2, args_chunk_spec=[0, 0]).step(torch.ones(2, 6))

    class TwoRanks(pipeline.PipelineSchedule):
        @staticmethod
        def planner(ranks, stages, microbatches):
            return planners.gpipe(2, 2, microbatches)

    with pytest.raises(ScheduleError, match="actions for 2 ranks, not 1"):
        TwoRanks(stage, 2)


def test_bad_results_name_their_stage():
    x = torch.ones(2, 6)
    with pytest.raises(ValueError, match=r"one element, but gave shape \(1, 6\)") as caught:
        Schedule1F1B(PipelineStage(Block(), 0, 1), 2, torch.sub).step(x, target=x)
    assert caught.value.__notes__ == ["in pipeline stage 0, microbatch 0"]
    stages = [PipelineStage(Apply(lambda *_: object()), index, 2) for index in range(2)]
    with pytest.raises(TypeError, match="stage 0 returned a object"):
        pipeline.ScheduleLoopedBFS(stages, 2).step(x)
