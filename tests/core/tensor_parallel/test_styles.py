import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hyper_parallel.core.dtensor import DTensor, Replicate, Shard
from hyper_parallel.core.tensor_parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from hyper_parallel.testing import CommMode, assert_parity
from tests.core.dtensor.helpers import place, values

R, SEQUENCE = Replicate(), Shard(1)


class OwnLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Block(nn.Module):
    def __init__(self, hidden=8, linear=nn.Linear, gated=True):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.up, self.down = linear(4, hidden), linear(hidden, 4)
        self.gate = linear(4, hidden) if gated else None

    def forward(self, x):
        normed = self.norm(x)
        hidden = functional.relu(self.up(normed), inplace=True)
        return x + self.down(hidden * self.gate(normed) if self.gate else hidden)


def parallel_copy(world, reference, plan):
    return parallelize_module(copy.deepcopy(reference.to(world.device)), world.mesh(tp=-1), plan)


def compare(world, reference, model, length=6, cut=lambda t: t):
    """One forward and backward of both. Returns the parallel model's records for each."""
    whole = values(world, 2, length, 4).requires_grad_()
    x, expected = cut(whole).detach().requires_grad_(), reference(whole)
    expected.backward(whole.detach().cos())
    with CommMode() as forward:
        actual = model(x)
    with CommMode() as backward:
        actual.backward(cut(whole).detach().cos())
    torch.testing.assert_close((actual, x.grad), (cut(expected), cut(whole.grad)))
    assert_parity(reference, model)
    return forward, backward


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize(
    "options",
    [{}, {"gated": False}, {"hidden": 5}, {"hidden": 5, "gated": False, "linear": OwnLinear}],
    ids=str,
)
def test_one_all_reduce_each_way_per_block(world, options):
    reference = nn.Sequential(Block(**options), Block(**options))
    plan = {"*.[gu]*": ColwiseParallel(), "*.down": RowwiseParallel()}
    model = parallel_copy(world, reference, plan)
    for each in (model, model, copy.deepcopy(model)):
        reference.zero_grad()
        each.zero_grad()
        for comm in compare(world, reference, each):
            comm.assert_counts(all_reduce=2 * (world.size > 1))


def sequence_plan():
    return {
        "*.norm": SequenceParallel(),
        "*.[gu]*": ColwiseParallel(input_layouts=SEQUENCE),
        "*.down": RowwiseParallel(output_layouts=SEQUENCE),
    }


@pytest.mark.ranks(3)
def test_sequence_parallel_counts(world):
    reference = nn.Sequential(Block(), Block())
    model = parallel_copy(world, reference, sequence_plan())
    for comm in compare(world, reference, model, cut=lambda t: t.chunk(3, 1)[world.rank]):
        comm.assert_counts(all_gather=2, reduce_scatter=2)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("length", [5, 2])
def test_sequence_that_does_not_divide(world, length):
    reference = nn.Sequential(Block(), Block())
    ends = PrepareModuleInputOutput(
        input_layouts=R,
        desired_input_layouts=SEQUENCE,
        use_local_input=True,
        output_layouts=SEQUENCE,
        desired_output_layouts=R,
    )
    compare(
        world, reference, parallel_copy(world, reference, {"": ends, **sequence_plan()}), length
    )


@pytest.mark.ranks(2)
def test_checkpointed_blocks_under_autocast(world):
    reference = Block()
    model = parallel_copy(world, reference, {"[gu]*": ColwiseParallel(), "down": RowwiseParallel()})
    for each in (reference, model):
        with torch.autocast(world.device.type, torch.bfloat16):
            checkpoint(each, values(world, 3, 4), use_reentrant=False).square().sum().backward()
    assert_parity(reference, model, rtol=2e-2, atol=1e-3)


@pytest.mark.ranks(2)
def test_a_shared_input_is_gathered_again_after_a_write(world):
    reference = Block()
    model = parallel_copy(
        world, reference, {"[gu]*": ColwiseParallel(input_layouts=SEQUENCE, output_layouts=R)}
    )
    whole = values(world, 1, 4, 4)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            x = whole.chunk(2, 1)[world.rank].clone()
            model.up(x)
            torch.testing.assert_close(model.gate(x.mul_(2)), reference.gate(whole * 2))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "styles",
    [
        (RowwiseParallel(input_layouts=R), ColwiseParallel(output_layouts=R)),
        (ColwiseParallel(), RowwiseParallel()),
    ],
    ids=["vocabulary", "hidden"],
)
def test_embedding_tied_to_the_head(world, styles):
    reference = nn.Sequential(nn.Embedding(6, 5, padding_idx=3), nn.Linear(5, 6, bias=False))
    reference[1].weight = reference[0].weight
    model = parallel_copy(world, reference, dict(zip("01", styles, strict=True)))
    assert model[0].weight is model[1].weight
    tokens = torch.tensor([[5, 0, 3], [3, 2, 5]], device=world.device)
    for each in (reference, model):
        each(tokens).sin().sum().backward()
    assert_parity(reference, model)


@pytest.mark.ranks(2)
def test_dtensors_in_and_out(world):
    mesh, reference, whole = world.mesh(tp=2), Block().to(world.device), values(world, 3, 4)
    prepare = PrepareModuleInput(
        input_kwarg_layouts={"x": Shard(0)}, desired_input_kwarg_layouts={"x": R}
    )
    plan = {
        "": prepare,
        "norm": SequenceParallel(sequence_dim=0),
        "[gu]*": ColwiseParallel(use_local_output=False),
        "down": RowwiseParallel(use_local_output=False),
    }
    model = parallelize_module(copy.deepcopy(reference), mesh, plan)
    output = model(x=place(whole, mesh, Shard(1)))
    assert isinstance(output, DTensor) and output.placements == (R,)
    for result in (output, reference(whole)):
        result.square().sum().backward()
    assert_parity(reference, model)


@pytest.mark.ranks(4)
def test_misuse(world):
    square = world.mesh(dp=2, tp=2)
    mesh, block, x = square["tp"], Block().to(world.device), values(world, 3, 4)
    for arguments, error, words in [
        ((square, {}), ValueError, "1-D mesh"),
        ((mesh, {"up": ColwiseParallel}), TypeError, "not a style"),
        (
            (mesh, {"up": ColwiseParallel(), "norm": RowwiseParallel()}),
            NotImplementedError,
            "LayerNorm",
        ),
    ]:
        with pytest.raises(error, match=words):
            parallelize_module(block, *arguments)
    assert not isinstance(block.up.weight, DTensor)
    for plan, words in [(None, "no plan"), ({"missing": ColwiseParallel()}, "no submodule")]:
        with pytest.warns(UserWarning, match=words):
            parallelize_module(block, mesh, plan)
    parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    parallelize_module(
        block.norm, mesh, PrepareModuleInput(input_layouts=R, desired_input_layouts=R)
    )
    for call, error, words in [
        (lambda: parallelize_module(block.up, mesh, RowwiseParallel()), ValueError, "already"),
        (lambda: block.down(values(world, 3, 8)), ValueError, "input_layouts"),
        (lambda: block.up(place(x, square["dp"], R)), ValueError, "own mesh"),
        (lambda: block.norm(x, x), ValueError, "2 positional values"),
        (lambda: block.norm(3), TypeError, "give None"),
        (lambda: ColwiseParallel(input_layouts="rows"), TypeError, "one placement"),
        (lambda: PrepareModuleInput(input_layouts=R), ValueError, "desired_input_layouts"),
        (lambda: PrepareModuleInput(input_kwarg_layouts={"x": R}), ValueError, "same names"),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.ranks(3)
def test_uneven_input_features_of_a_column_wise_layer(world):
    reference, whole = nn.Linear(5, 4), values(world, 2, 5)
    style = ColwiseParallel(input_layouts=Shard(-1), output_layouts=R)
    model = parallel_copy(world, reference, style)
    torch.testing.assert_close(model(whole.chunk(3, -1)[world.rank]), reference(whole))


@pytest.mark.ranks(2)
def test_an_earlier_models_uneven_sequence_costs_a_later_one_nothing(world):
    mesh, x = world.mesh(tp=2), values(world, 1, 3, 4)
    cut = RowwiseParallel(input_layouts=R, output_layouts=SEQUENCE)
    earlier = parallelize_module(nn.Linear(4, 4).to(world.device), mesh, cut)
    earlier(x)
    later = parallelize_module(nn.LayerNorm(4).to(world.device), mesh, SequenceParallel())
    with CommMode() as comm:
        later(x)
    comm.assert_counts()
