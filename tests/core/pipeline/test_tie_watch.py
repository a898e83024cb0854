"""Ties survive a split made by hand, with no labels."""

import copy
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from hyper_parallel import PipelineStage, Schedule1F1B, ScheduleZBVZeroBubble, fully_shard
from hyper_parallel.core.pipeline import ScheduleError, label_layers, tie_watch, tie_weight
from hyper_parallel.core.pipeline.loose_ends import Ends, held_ends, join_ends
from hyper_parallel.testing import CommMode
from tests.core.pipeline.helpers import WIDTH, assert_same_gradients, data


def linears(count, *ties):
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(count)]
    for first, second in ties:
        layers[second].weight = layers[first].weight
    return nn.Sequential(*layers)


def loose_ends(layers):
    held = held_ends({f"stage0.{position}": layer for position, layer in enumerate(layers)})
    return [ends for ends, _ in held if len(ends.held) < ends.size]


def halves(model, rank):
    return {rank: model[2 * rank : 2 * rank + 2]}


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
    comm = check(world, reference, halves(copy.deepcopy(reference), world.rank))
    comm.assert_counts(send=2 + crossing, recv=2 + crossing)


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


class Around(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.inner = layer

    def forward(self, x):
        return self.inner(x).tanh()


def listed_twice(model):
    model[3] = model[0]


def inserted_twice(model):
    del model[3]
    model.insert(3, model[0])


def inside_another_layer(model):
    model[3] = Around(model[0])


def inside_two_layers(model):
    model[0] = Around(model[0])
    model[2] = Around(nn.Identity())
    model[2].inner = model[0].inner


def weight_alone(model):
    model[3].weight = model[0].weight


def labelled_at_one_end(model):
    weight_alone(model)
    tie_weight(model[0], "weight", key="ends")


def labelled_and_untied(model):
    weight_alone(model)
    label_layers(model)
    model[3].weight = nn.Parameter(model[0].weight + 1)
    label_layers(model)


def untied_by_copying(model):
    weight_alone(model)
    model[3] = copy.deepcopy(model[3])


def a_copy_beside_the_labelled_tie(model):
    weight_alone(model)
    model[2] = copy.deepcopy(model[3])
    label_layers(model)


@pytest.mark.parametrize("prunes", [False, True], ids=["sliced", "pruned"])
@pytest.mark.ranks(2)
def test_ways_to_tie_a_copied_or_emptied_model(world, prunes):
    def emptied(model):
        values = model.state_dict()
        model.to_empty(device=world.device).load_state_dict(values)
        return model

    ties = listed_twice, inserted_twice, inside_another_layer, inside_two_layers, weight_alone
    copies = untied_by_copying, a_copy_beside_the_labelled_tie
    for tie in (*ties, *copies, labelled_at_one_end, labelled_and_untied):
        reference = linears(4).to(world.device)
        model = emptied(copy.deepcopy(reference)) if prunes else copy.deepcopy(reference)
        tie(reference), tie(model)
        parts = halves(model, world.rank)
        if prunes:
            for other in {0, 1, 2, 3} - {2 * world.rank, 2 * world.rank + 1}:
                model[other] = nn.Identity()
            parts = {world.rank: model}
        check(world, reference, parts)


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.net = nn.Sequential(self.linear, nn.Tanh())


@pytest.mark.ranks(2)
def test_aliases_in_blocks_that_are_alike_are_not_tied(world):
    blocks = nn.ModuleList([Aliased(), Aliased()]).to(world.device)
    reference = copy.deepcopy(nn.Sequential(*(block.net for block in blocks)))
    part = nn.Sequential(
        *(b.net if i == world.rank else nn.Identity() for i, b in enumerate(blocks))
    )
    check(world, reference, {world.rank: part})


@pytest.mark.ranks(2)
def test_a_tie_in_doubt_is_an_error_until_it_is_declared(world):
    def schedule(part):
        return Schedule1F1B(PipelineStage(part, world.rank, 2), 2)

    model = linears(3, (0, 2))
    with pytest.raises(ScheduleError, match="unclear which to which"):
        schedule(model if world.rank else model[:1])  # one rank has kept both ends
    own = Aliased()
    with pytest.raises(ScheduleError, match="unclear which to which"):
        schedule(own.net)
    for name in ("weight", "bias"):
        tie_weight(own.linear, name, key=f"{name} of {world.rank}")
    schedule(own.net)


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
    assert [(ends.size, ends.held) for ends in loose_ends(model[2:])] == [(2, (1,))]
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
        tie_watch._parents[id(layer)].clear()
    tie_watch._holders.clear()
    tie_watch._catch_up()
    assert [ends.held for ends in loose_ends(model[1:3])] == [(None,), (None,), (1,)]


@pytest.mark.parametrize("earlier", [True, False])
@pytest.mark.ranks(2)
def test_alike_ties_where_one_rank_built_another_model(world, earlier):
    def build_another(rank):
        if world.rank == rank:
            with torch.device("meta"):
                linears(2, (0, 1))

    build_another(1 if earlier else None)
    reference = linears(4, (0, 3), (1, 2)).to(world.device)
    build_another(None if earlier else 1)
    check(world, reference, halves(copy.deepcopy(reference), world.rank))
    build_another(0)  # leaves the ranks level for the next test


def test_ranks_that_built_different_numbers_of_models():
    def ends(*pairs):
        return [Ends("a = b", (serial, serial), 2, (position,)) for serial, position in pairs]

    assert list(join_ends(ends((0, 0), (1, 1))).values()) == ["a = b #0"] * 2
    with pytest.raises(ScheduleError, match=r"tied across stages \(a = b\).*label_layers"):
        join_ends(ends((0, 0), (1, 0), (1, 1), (2, 1)))


def test_the_watch_lets_odd_modules_be():
    ring = Around(linears(2, (0, 1)))
    ring.inner[0].owner = ring
    assert copy.deepcopy(ring).inner[1].weight.equal(ring.inner[0].weight)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated
        scripted = torch.jit.script(linears(2, (0, 1)))
        assert copy.deepcopy(Around(scripted)).cpu()(torch.ones(WIDTH)).shape == (WIDTH,)


def test_the_watch_stays_out_of_compiled_code():
    model, can_trace_to = linears(3, (0, 1)), torch.__version__ >= "2.13"

    def forward(x):
        model[2].bias = model[0].bias
        return (model.to(x.device) if can_trace_to else model)(x)

    x = torch.ones(WIDTH)
    assert torch.compile(forward, backend="eager", fullgraph=True)(x).equal(model(x))


def test_threads_may_build_models_at_once():
    def retie(_):
        model = linears(2, (0, 1))
        model[1].weight = nn.Parameter(torch.ones(WIDTH, WIDTH))
        return loose_ends(model[:1])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert not any(pool.map(retie, range(100)))
    finally:
        sys.setswitchinterval(interval)


def test_a_watched_model_is_saved_as_plain_data(tmp_path):
    torch.save(linears(2, (0, 1)), tmp_path / "model")
    assert b"hyper_parallel" not in (tmp_path / "model").read_bytes()
