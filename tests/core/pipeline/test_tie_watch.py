"""Ties survive a split made by hand, with no labels."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from hyper_parallel import PipelineStage, Schedule1F1B, ScheduleZBVZeroBubble, fully_shard
from hyper_parallel.core.pipeline import ScheduleError, tie_watch
from hyper_parallel.core.pipeline.tie_watch import LooseEnds, join_ends, loose_ends
from hyper_parallel.testing import CommMode
from tests.core.pipeline.helpers import WIDTH, assert_same_gradients, data


def linears(count, *ties):
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(count)]
    for first, second in ties:
        layers[second].weight = layers[first].weight
    return nn.Sequential(*layers)


def check(world, reference, parts, kind=Schedule1F1B):
    """`parts` maps this rank's stage indices to modules that keep the reference's names."""
    stages = [PipelineStage(part, i, len(parts) * world.size) for i, part in parts.items()]
    schedule = kind(stages, 2, mse_loss)
    for _ in range(2):
        x, target = data(world)
        mse_loss(reference(x), target).backward()
        with CommMode() as comm:
            schedule.step(x, target=target)
    for part in parts.values():
        assert_same_gradients(reference, part)
    return comm


@pytest.mark.parametrize(
    ("ties", "crossing"),
    [([(0, 3)], 1), ([(0, 3), (1, 2)], 2), ([(0, 1), (1, 3)], 1), ([(0, 1), (2, 3)], 0)],
)
@pytest.mark.ranks(2, sanitize=True)
def test_slices_of_a_whole_model(world, ties, crossing):
    reference = linears(4, *ties).to(world.device)
    part = copy.deepcopy(reference)[2 * world.rank : 2 * world.rank + 2]
    check(world, reference, {world.rank: part}).assert_counts(send=2 + crossing, recv=2 + crossing)


@pytest.mark.ranks(2)
def test_a_pruned_and_sharded_copy_for_each_stage(world):
    reference, parts = linears(4, (2, 3), (0, 3), (0, 1)).to(world.device), {}
    mesh = world.mesh(pp=2, dp=1)["dp"]
    for index in (world.rank, 3 - world.rank):
        parts[index] = copy.deepcopy(reference)
        for other in set(range(4)) - {index}:
            parts[index][other] = nn.Identity()
        fully_shard(parts[index], mesh=mesh)
    check(world, reference, parts, ScheduleZBVZeroBubble)


@pytest.mark.ranks(2)
def test_a_layer_that_is_listed_twice(world):
    a, b, c = linears(3).to(world.device)
    reference = nn.Sequential(a, b, c, a)
    part = copy.deepcopy(reference)[2 * world.rank : 2 * world.rank + 2]
    check(world, reference, {world.rank: part})


@pytest.mark.ranks(2)
def test_equal_layers_and_weights_taken_over_are_not_tied(world):
    reference = linears(2).to(world.device)
    reference[1].load_state_dict(reference[0].state_dict())
    model = copy.deepcopy(reference)
    for index in range(2):
        old, model[index] = linears(2).to(world.device)
        model[index].weight = old.weight
    model.load_state_dict(reference.state_dict())
    check(world, reference, {world.rank: model[world.rank :][:1]})


def test_untying_retying_and_swapping():
    model = linears(3, (0, 2)).to_empty(device="meta")
    model[2].weight = model[0].weight
    assert [ends[2:] for ends, _ in loose_ends(model[2:])] == [(2, (1,))]
    assert not loose_ends(model)
    model[2].weight = nn.Parameter(model[0].weight.clone())
    model[1], model[2] = model[2], model[1]
    assert not loose_ends(model[:1]) + loose_ends(model[1:])


def test_a_model_built_before_the_import():
    model = linears(3, (0, 1))
    model.append(model[2])
    for layer in model:
        vars(layer).pop(tie_watch.ENDS, None)
        vars(layer).pop(tie_watch.REPEATS, None)
    tie_watch._holders.clear()
    tie_watch._catch_up()
    assert [ends.held for ends, _ in loose_ends(model[1:3])] == [(None,), (None,), (1,)]


def test_ranks_that_built_different_numbers_of_models():
    def ends(*pairs):
        return [LooseEnds("a = b", serial, 2, (position,)) for serial, position in pairs]

    assert list(join_ends(ends((0, 0), (1, 1))).values()) == ["a = b #0"] * 2
    with pytest.raises(ScheduleError, match=r"tied across stages \(a = b\).*label_layers"):
        join_ends(ends((0, 0), (1, 0), (1, 1), (2, 1)))


def test_a_watched_model_is_saved_as_plain_data(tmp_path):
    torch.save(linears(2, (0, 1)), tmp_path / "model")
    assert b"hyper_parallel" not in (tmp_path / "model").read_bytes()
