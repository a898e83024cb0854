"""Splitting a model into stages, and what the stages call their parameters."""

import itertools
from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hyper_parallel.core.pipeline import PipelineStage, label_layers, split_layers
from tests.core.pipeline.helpers import WIDTH, Block, blocks


def sizes(count, stages, costs=None):
    return [len(part) for part in split_layers([nn.Tanh() for _ in range(count)], stages, costs)]


def stages_of(parts):
    return [PipelineStage(part, index, len(parts)) for index, part in enumerate(parts)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(5, WIDTH), nn.ModuleList(blocks(3))
        self.norm = nn.BatchNorm1d(WIDTH)

    def split(self, count):
        return split_layers([self.embed, *self.layers, nn.Tanh(), self.norm], count, model=self)


@given(st.lists(st.integers(0, 40).map(lambda n: n / 8), min_size=1, max_size=8), st.data())
def test_the_heaviest_stage_is_as_light_as_any_split_makes_it(costs, data):
    stages = data.draw(st.integers(1, len(costs)))
    layers = [nn.Tanh() for _ in costs]
    parts = split_layers(layers, stages, costs)
    best = min(
        max(sum(costs[a:b]) for a, b in itertools.pairwise((0, *cuts, len(costs))))
        for cuts in itertools.combinations(range(1, len(costs)), stages - 1)
    )
    assert len(parts) == stages
    assert all(parts)
    assert [layer for part in parts for layer in part] == layers
    assert max(sum(costs[layers.index(layer)] for layer in part) for part in parts) == best


def test_the_other_stages_are_even_too():
    assert sorted(sizes(10, 4)) == [2, 2, 3, 3]
    assert sizes(7, 4, torch.tensor([100, 1, 1, 1, 1, 1, 1])) == [1, 2, 2, 2]
    assert sizes(3, 2, [1e-300, 1e300, 1e-299]) == [2, 1]
    assert set(sizes(2048, 64)) == {32}


@pytest.mark.parametrize(
    ("stages", "costs", "message"),
    [
        (0, None, "num_stages"),
        (3, None, "from 1 to the 2 layers"),
        (1, [1], "1 entries for 2 layers"),
        (1, [1, -1], "not negative"),
        (1, [1, float("nan")], "finite"),
    ],
)
def test_bad_splits(stages, costs, message):
    with pytest.raises(ValueError, match=message):
        sizes(2, stages, costs)


def test_bad_layers():
    with pytest.raises(TypeError, match=r"layers\[1\] is a builtin"):
        split_layers([Block(), torch.tanh], 1)
    with pytest.raises(ValueError, match=r"layers\[0\] is not a submodule of model"):
        split_layers([Block()], 1, model=Model())
    with pytest.raises(ValueError, match="two different layers are named '0'"):
        PipelineStage(split_layers(blocks(1), 1)[0] + split_layers(blocks(1), 1)[0], 0, 1)


def test_a_checkpoint_has_the_whole_models_names_and_loads_under_another_split():
    saved, loaded = Model(), Model()
    checkpoint = {k: v for s in stages_of(saved.split(2)) for k, v in s.state_dict().items()}
    assert list(checkpoint) == list(saved.state_dict())
    for stage in stages_of(loaded.split(5)):
        stage.load_state_dict({name: checkpoint[name] for name in stage.state_dict()})
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("container", [dict, nn.ModuleDict, nn.Sequential])
def test_names_come_from_the_container(container):
    layers = OrderedDict(first=nn.PReLU(), second=nn.PReLU())
    _, stage = stages_of(split_layers(container(layers), 2))
    assert dict(stage.named_parameters()) == {"second.weight": layers["second"].weight}
    assert list(stage.parameters()) == [layers["second"].weight]


def test_names_of_a_split_by_hand_never_collide():
    model = nn.Sequential(nn.PReLU(), nn.PReLU())
    assert list(PipelineStage([model[1]], 1, 2).state_dict()) == ["stage1.0.weight"]
    label_layers(model)
    assert list(PipelineStage([model[1]], 1, 2).state_dict()) == ["1.weight"]


def test_inner_depth():
    layers = blocks(3)
    given = [layers, nn.ModuleList(layers), nn.ModuleDict({"a": layers[0]}), nn.Sequential(*layers)]
    assert [PipelineStage(each, 0, 1).inner_depth for each in given] == [3, 3, 1, 1]
    assert PipelineStage(layers[0], 0, 1).submod is layers[0]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((Block(), 2, 2), ValueError, "stage_index=2 is outside"),
        ((Block(), -1, 2), ValueError, "stage_index=-1 is outside"),
        ((Block(), 0.0, 2), TypeError, "must be integers"),
        (([], 0, 2), ValueError, "no modules"),
        ((torch.tanh, 0, 2), TypeError, "nn.Module or a list"),
        ((Block(), 0, 2, "cpu", -100), ValueError, "group that holds this rank"),
    ],
)
def test_bad_stages(arguments, error, message):
    with pytest.raises(error, match=message):
        PipelineStage(*arguments)
