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
from tests.core.fully_shard.helpers import (
    WIDTH,
    Block,
    Net,
    Twins,
    batch,
    is_sharded,
    shard_blocks,
    shard_layers,
    whole,
)

on_two = pytest.mark.ranks(2)
reentrant = partial(checkpoint, use_reentrant=True)
non_reentrant = partial(checkpoint, use_reentrant=False)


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


def run_calls(net, calls, rank, x):
    values, used = [x], x
    for what, source, users in calls:
        value = values[source % len(values)]
        if isinstance(what, tuple):
            run, inner = what
            values.append(run(partial(run_calls, net, inner, rank), value))
        else:
            values.append(value.sin() if what is None else net.blocks[what](value))
        used = used + values[-1] if rank in users else used
    return used / 2


def without_gradients(function, x):
    with torch.no_grad():
        return function(x)


@on_two
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_any_graph_of_layers_and_checkpoints(world):
    def calls_of(what):  # A call: what runs, the value it reads, and the ranks that use its result.
        call = st.tuples(what, st.integers(0, 3), st.sets(st.integers(0, 1)))
        return st.lists(call, min_size=1, max_size=3)

    layer, how = st.sampled_from([0, 1, 2, None]), st.sampled_from([reentrant, non_reentrant])
    inner = calls_of(layer | st.tuples(how, calls_of(layer)))
    forwards = st.lists(calls_of(layer | st.tuples(how, inner)), min_size=1, max_size=2)

    @settings(max_examples=25)
    @given(forwards, st.booleans(), st.sampled_from([None, True, False]), st.booleans())
    def run(forwards, root, reshard, freeze):
        torch.manual_seed(0)
        twins = shard_layers(world, 3, root, reshard_after_forward=reshard)
        for net in (twins.reference, twins.model):
            net.blocks[1].requires_grad_(not freeze)

        def route(net, x, calls, rank):
            return net.head(run_calls(net, calls, rank, x))

        def loss(model, x, rank):
            return sum(by_rank(partial(route, calls=calls))(model, x, rank) for calls in forwards)

        twins.backward(loss)
        twins.check_gradients()

    run()


@on_two
@pytest.mark.parametrize("run", [reentrant, non_reentrant])
def test_a_checkpoint_that_one_rank_uses_runs_a_layer_without_gradients(world, run):
    def route(net, x, rank):
        def distil(x):
            return net.blocks[1](x) * without_gradients(net.blocks[0], x)

        return net.head([x, run(distil, x)][rank])

    shard_layers(world, 2, root=True).train(by_rank(route), steps=1)


@on_two
@pytest.mark.parametrize("run", [reentrant, non_reentrant])
def test_a_checkpoint_of_many_layers_frees_them_one_by_one(world, run):
    model, freed = shard_layers(world, 3, root=True).model, []

    def layers(x):
        for block in model.blocks:
            x = block(x).sin()
            if x.requires_grad:
                x.register_hook(lambda _: freed.append(sum(map(is_sharded, model.blocks))))
        return x

    model(batch(world).requires_grad_(), lambda net, x: net.head(run(layers, x))).sum().backward()
    assert freed[-1] == 1  # As the gradient leaves the second block, the third is free.


@on_two
@pytest.mark.parametrize("reshard", [None, True])
def test_a_second_forward_gathers_the_root_no_more_often(world, reshard):
    model = Twins(world).shard(reshard_after_forward=reshard).model
    with CommMode() as comm:
        (model(batch(world)) + model(batch(world, seed=1))).sum().backward()
    comm.assert_counts(all_gather=8 + (3 if reshard else 1), reduce_scatter=3)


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


@pytest.mark.ranks(2, sanitize=True)
@pytest.mark.parametrize("root", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_a_non_reentrant_checkpoint_of_many_layers_is_used_on_one_rank(world, root, nested):
    def run(net, x):
        for block in net.blocks:
            with torch.autograd.graph.save_on_cpu():  # Its hooks hide the checkpoint's.
                x = non_reentrant(block, x) if nested else block(x)
            x = x.sin()
        return x

    def route(net, x, rank):
        return net.head([x, non_reentrant(run, net, x)][rank])

    twins = shard_layers(world, 4, root, reshard_after_forward=True)
    with CommMode() as comm:
        twins.backward(by_rank(route))
    comm.assert_counts(all_gather=10, reduce_scatter=5)
    twins.check_gradients()


@on_two
def test_one_rank_recomputes_only_after_it_has_passed_the_layers(world):
    def route(net, x, rank):
        def run(x):
            x = x.sin()
            return [x, net.blocks[1](net.blocks[0](x))][rank]

        return net.head(non_reentrant(run, x))

    shard_layers(world, 2, root=True).train(by_rank(route), steps=1)


@on_two
def test_a_backward_that_starts_at_a_reentrant_checkpoint(world):
    def loss(model, x, rank):
        def twice(x):
            first = model(x, lambda net, x: net.head([x, net.blocks[0](x)][rank]))
            return (first * model(x, lambda net, x: net.head(x))).mean()

        return reentrant(twice, x.requires_grad_())

    shard_layers(world, 2, root=True).train(loss, steps=1)


@on_two
def test_one_rank_recomputes_a_frozen_layer_that_no_gradient_passes(world):
    def loss(model, x, rank):
        def route(net, x):
            y = net.blocks[1](x)
            return net.head([y, non_reentrant(lambda y: net.blocks[0](x) * y, y)][rank])

        return model(x, route).square().mean()

    twins = shard_layers(world, 2, root=True)
    for net in (twins.reference, twins.model):
        net.blocks[0].requires_grad_(False)
    twins.train(loss, steps=1)


@on_two
@pytest.mark.parametrize("accumulated", [False, True])
def test_two_models_in_one_backward_and_layers_unused_on_one_rank(world, accumulated):
    twins = Twins(world, nn.ModuleList([Net(), Net()]))
    for net in twins.model:
        shard_blocks(net)
    if accumulated:  # The second model's last block is then reduced only as backward ends.
        twins.model[1].set_requires_gradient_sync(False)
        twins.backward(lambda models, x, rank: models[1](x).mean())
        twins.model[1].set_requires_gradient_sync(True)

    def loss(models, x, rank):
        first = models[0](x, lambda net, x: net.head([x, net.blocks[1](net.blocks[0](x))][rank]))
        return (first * models[1](x, lambda net, x: net.head(net.blocks[0](x)))).mean()

    twins.train(loss, steps=1)


@on_two
def test_an_inputs_gradient_passes_a_layer_on_one_rank(world):
    def route(net, x):
        return net.head([x, net.blocks[1](net.blocks[0](x))][world.rank]).square().mean()

    twins, x = shard_layers(world, 2, root=True), batch(world).requires_grad_()
    assert_close(*(torch.autograd.grad(net(x, route), x) for net in (twins.model, twins.reference)))
    twins.train(steps=1)


class Redo(torch.autograd.Function):
    """A reentrant checkpoint that nothing gives away as one."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(grad)
        return None, ctx.x.grad


@on_two
@pytest.mark.parametrize("around_root", [False, True])
def test_checkpoints_of_an_unknown_kind(world, around_root):
    def route(net, x):
        return net.head(Redo.apply(net.blocks[1], Redo.apply(net.blocks[0], x * net.gain)))

    def loss(model, x, rank):
        run = partial(model, route=route)
        return (Redo.apply(run, x.requires_grad_()) if around_root else run(x)).square().mean()

    model = Net()
    model.gain = nn.Parameter(torch.randn(WIDTH))
    twins = Twins(world, model).shard()
    with CommMode() as comm:
        twins.backward(loss)
    assert len(comm.where(kind="reduce_scatter").records) == 3
    twins.train(loss, steps=1)


@on_two
def test_a_list_that_stays_gathered_after_a_recomputation(world):
    def route(net, x, rank):
        return net.head(non_reentrant(lambda x: net.blocks[1](x).sin(), net.blocks[0](x)))

    twins = Twins(world)
    fully_shard(list(twins.model.blocks))
    fully_shard(twins.model).set_reshard_after_backward(False)
    twins.backward(by_rank(route))
    twins.model.set_reshard_after_backward(True)
    with CommMode() as comm:
        twins.backward(by_rank(route))
    comm.assert_counts(all_gather=1, reduce_scatter=2)
    twins.check_gradients()
