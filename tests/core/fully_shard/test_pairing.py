"""Ranks that would mix up units of one size are stopped, and no others are."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel import DeviceMesh, fully_shard
from hyper_parallel.core.fully_shard import pairing
from hyper_parallel.testing import RankFailure, run_ranks
from tests.core.fully_shard.helpers import WIDTH, Block, Net, Twins, batch, shard_layers

on_two = pytest.mark.ranks(2)


def mixed_up(size, body):
    with pytest.raises(RankFailure, match="would mix up the parameters or gradients") as caught:
        run_ranks(body, size)
    return str(caught.value)


@pytest.mark.parametrize("replicas", [1, 2])
def test_ranks_whose_losses_use_different_models_are_stopped(replicas):
    def body(world):
        mesh = world.mesh(replicate=replicas, shard=-1)
        models = [fully_shard(Block(), mesh=mesh) for _ in range(2)]
        outputs = [model(batch(world)) for model in models]
        outputs[world.rank * 2 // world.size].sum().backward()

    assert "reduced model" in mixed_up(2 * replicas, body)


@pytest.mark.parametrize(("root", "training"), [(True, True), (False, True), (True, False)])
def test_ranks_that_call_different_layers_of_one_size_are_stopped(root, training):
    def body(world):
        model = shard_layers(world, 2, root).model
        for _ in range(1 if training else 2):
            with torch.set_grad_enabled(training):
                output = model(batch(world), lambda net, x: net.head(net.blocks[world.rank](x)))
        if training:
            output.sum().backward()

    assert re.search(r"Rank (\d) gathered 'blocks\.\1', 'head'", mixed_up(2, body))


@on_two
def test_comparing_notes_leaves_few_keys_in_the_store(world):
    model = fully_shard(nn.Linear(WIDTH, 1).to(world.device))
    store = dist.group.WORLD.get_group_store()
    before = store.num_keys()
    with torch.no_grad():
        for _ in range(300):
            model(batch(world))
    assert store.num_keys() - before < 140


@on_two
def test_a_replica_that_first_evaluates_alone_through_a_wrapper(world):
    twins = Twins(world, Net(1)).shard(mesh=world.mesh(replicate=2, shard=1))
    if world.rank == 0:
        with torch.no_grad():
            nn.Sequential(twins.model, nn.Softmax(-1))(batch(world))
    twins.train()


@on_two
def test_replicas_that_repeat_a_layer_more_or_less_often(world):
    def loss(model, x, rank):
        def route(net, x):
            for _ in range(1 + rank):
                x = net.blocks[0](x)
            return net.head(x)

        return model(x, route).square().mean()

    Twins(world, Net(1)).shard(mesh=world.mesh(replicate=2, shard=1)).train(loss)


def mesh_on_a_new_group(world):
    return DeviceMesh.from_group(dist.new_group([0, 1]), world.device.type)


@on_two
def test_a_rank_that_shards_a_model_and_never_runs_it(world):
    mesh, twins, spare = mesh_on_a_new_group(world), Twins(world, Net(1)), Block()
    if world.rank == 0:
        fully_shard(spare, mesh=mesh)
    twins.shard(mesh=mesh).train()


@on_two
def test_a_group_made_again_on_the_same_store(world):
    mesh = mesh_on_a_new_group(world)
    for order in (1, -1):
        pairing._notes.pop(mesh.get_group(), None)  # The store keeps its keys, as torchrun's does.

        def route(net, x, order=order):
            return net.head(nn.Sequential(*net.blocks[::order])(x)).square().mean()

        Twins(world).shard(mesh=mesh).train(lambda model, x, _: model(x, route), steps=1)
