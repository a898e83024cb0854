"""Ranks whose backwards reach different units, and gradients that share memory."""

from functools import partial, reduce

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from hyper_parallel import fully_shard
from hyper_parallel.core.fully_shard import hold_unsharded
from hyper_parallel.testing import CommMode
from tests.core.fully_shard.helpers import WIDTH, Block, Net, Twins, batch, is_sharded, whole

on_two = pytest.mark.ranks(2)
reentrant = partial(checkpoint, use_reentrant=True)


def shard_layers(world, blocks, root=False, **options):
    twins = Twins(world, Net(blocks))
    for layer in (*twins.model.blocks, twins.model.head):
        fully_shard(layer, **options)
    if root:
        fully_shard(twins.model)
    return twins


def by_rank(route):
    def loss(model, x, rank):
        return model(x.requires_grad_(), partial(route, rank=rank)).square().mean()

    return loss


@pytest.mark.ranks(2, sanitize=True)
@pytest.mark.parametrize(("root", "checkpointed"), [(False, False), (True, True), (False, True)])
def test_each_rank_uses_another_layer(world, root, checkpointed):
    def route(net, x, rank):
        branches = [reentrant(block, x) if checkpointed else block(x) for block in net.blocks]
        return net.head(branches[rank])

    twins = shard_layers(world, 3, root)
    twins.train(by_rank(route))
    assert is_sharded(twins.model)


@on_two
@pytest.mark.parametrize("root", [False, True])
def test_a_checkpoint_whose_layers_are_unused_inside_it(world, root):
    def route(net, x, rank):
        return net.head(reentrant(lambda x: [x * 2, net.blocks[0](x), net.blocks[1](x)][rank], x))

    shard_layers(world, 2, root).train(by_rank(route), steps=1)


@on_two
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("nested", [False, True])
def test_a_checkpoint_of_many_layers_is_used_on_one_rank(world, nested):
    def route(net, x, rank):
        layers = [partial(reentrant, block) if nested else block for block in net.blocks]
        run = partial(reduce, lambda x, layer: layer(x), layers)
        return net.head([x, reentrant(run, x)][rank])

    shard_layers(world, 3, root=True).train(by_rank(route), steps=1)


@on_two
@pytest.mark.parametrize("call", [Net.forward, reentrant])
def test_other_ways_to_call_a_model_with_no_sharded_root(world, call):
    def loss(model, x, rank):
        def route(net, x):
            return net.head([block(x) for block in net.blocks][rank])

        return call(model, x.requires_grad_(), route).square().mean()

    shard_layers(world, 2).train(loss, steps=1)


@on_two
def test_a_gradient_passes_a_frozen_layer_on_one_rank(world):
    twins = shard_layers(world, 2, reshard_after_forward=True)
    for net in (twins.reference, twins.model):
        net.blocks[1].requires_grad_(False)

    def loss(model, x, rank):
        return model(x, lambda net, x: net.head(net.blocks[1]([x, net.blocks[0](x)][rank]))).sum()

    twins.train(loss, steps=1)


@on_two
def test_any_graph_of_layers_and_checkpoints(world):
    # A call: its blocks, if checkpointed, the value it reads, and the ranks that use its result.
    blocks = st.lists(st.integers(0, 2), min_size=1, max_size=3)
    call = st.tuples(blocks, st.booleans(), st.integers(0, 3), st.sets(st.integers(0, 1)))
    forwards = st.lists(st.lists(call, min_size=1, max_size=3), min_size=1, max_size=2)

    @settings(max_examples=15)
    @given(forwards, st.booleans(), st.sampled_from([None, True, False]), st.booleans())
    def run(forwards, root, reshard, freeze):
        torch.manual_seed(0)
        twins = shard_layers(world, 3, root, reshard_after_forward=reshard)
        for net in (twins.reference, twins.model):
            net.blocks[1].requires_grad_(not freeze)

        def route(net, x, calls, rank):
            values, used = [x], x
            for indices, checkpointed, source, users in calls:
                layers = nn.Sequential(*(net.blocks[index] for index in indices))
                value = values[source % len(values)]
                values.append(reentrant(layers, value) if checkpointed else layers(value))
                used = used + values[-1] if rank in users else used
            return net.head(used)

        def loss(model, x, rank):
            return sum(by_rank(partial(route, calls=calls))(model, x, rank) for calls in forwards)

        twins.backward(loss)
        twins.check_gradients()

    run()


@on_two
@pytest.mark.parametrize(("reshard", "gathers"), [(None, 3), (True, 6)])
def test_layers_cost_no_more_without_a_root(world, reshard, gathers):
    model = shard_layers(world, 2, reshard_after_forward=reshard).model
    others = [shard_layers(world, 1).model, fully_shard(Block().to(world.device))]
    unused = [other(batch(world)) for other in others]
    with CommMode() as comm:
        model(batch(world)).sum().backward()
    comm.assert_counts(all_gather=gathers, reduce_scatter=3)
    with CommMode() as comm:
        sum(output.sum() for output in unused).backward()
    comm.assert_counts(reduce_scatter=3)


class Offsets(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))

    def forward(self, x):
        return x + self.a[None] + self.b[None]


@on_two
@pytest.mark.parametrize("held", [False, True])
def test_accumulating_gradients_that_autograd_puts_in_one_memory(world, held):
    twins = Twins(world, Offsets())
    model = fully_shard(twins.model)
    rows = torch.randn(world.size, 3, 1, WIDTH, generator=torch.Generator().manual_seed(0))
    rows = rows.to(world.device)
    (twins.reference(rows.flatten(0, 2)).square().sum() / world.size).backward()
    hold = hold_unsharded(model if held else [])
    for index, row in enumerate(rows[world.rank]):
        model.set_requires_gradient_sync(held or index == 2)
        model(row).square().sum().backward()
    hold.wait()
    for _, expected, found in twins.pairs():
        assert_close(whole(found.grad), expected.grad)
