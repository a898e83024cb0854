"""What a step communicates, and how each setter changes that."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hyper_parallel import fully_shard
from hyper_parallel.core.fully_shard import hold_unsharded
from hyper_parallel.testing import CommMode
from tests.core.fully_shard.helpers import Net, Twins, batch, is_sharded, shard_blocks

on_two = pytest.mark.ranks(2)
sanitized_on_two = pytest.mark.ranks(2, sanitize=True)
either_recurse = pytest.mark.parametrize("recurse", [True, False])


def counted(twins):
    with CommMode() as comm:
        twins.backward()
    return comm


@on_two
@pytest.mark.parametrize(("reshard", "gathers"), [(None, 5), (True, 6), (False, 3), (1, 3), (2, 6)])
def test_one_gather_and_one_reduction_a_unit(world, reshard, gathers):
    twins = Twins(world).shard(reshard_after_forward=reshard)
    comm = counted(twins)
    comm.assert_counts(all_gather=gathers, reduce_scatter=3)
    block, head = 4 * (6 * 5 + 6 + 3 * 11 + 3), 4 * (5 + 1)  # The padded shards' bytes.
    gathered = {3: 2 * block + head, 5: 4 * block + head, 6: 4 * block + 2 * head}[gathers]
    comm.assert_bytes(all_gather=gathered, reduce_scatter=2 * (2 * block + head))
    twins.check_gradients()


@pytest.mark.ranks(1)
def test_one_rank_communicates_nothing(world):
    counted(Twins(world).shard()).assert_counts()


@pytest.mark.ranks(4, sanitize=True)
def test_resharding_to_a_smaller_group(world):
    twins = Twins(world, Net(1)).shard(reshard_after_forward=2)
    gathers = [record for record in counted(twins).records if record.kind == "all_gather"]
    assert [len(record.ranks) for record in gathers] == [4, 4, 2, 2]
    twins.step()
    twins.backward()
    twins.model(batch(world))  # The parts kept here are out of date after the step.
    twins.step()
    twins.train(steps=1)


@on_two
@either_recurse
def test_set_requires_gradient_sync(world, recurse):
    twins = Twins(world).shard()
    twins.model.set_requires_gradient_sync(False, recurse=recurse)
    for _ in range(2):
        counted(twins).assert_counts(all_gather=5, reduce_scatter=0 if recurse else 2)
    assert twins.model.head.weight.grad is None
    twins.model.set_requires_gradient_sync(requires_gradient_sync=True)
    counted(twins).assert_counts(all_gather=5, reduce_scatter=3)
    twins.check_gradients()


@pytest.mark.ranks(4)
@either_recurse
def test_set_requires_all_reduce(world, recurse):
    twins = Twins(world).shard(mesh=world.mesh(replicate=2, shard=2))
    twins.model.set_requires_all_reduce(False, recurse=recurse)
    for _ in range(2):
        counted(twins).assert_counts(all_gather=5, reduce_scatter=3, all_reduce=0 if recurse else 2)
    twins.model.set_requires_all_reduce(True)
    counted(twins).assert_counts(all_gather=5, reduce_scatter=3, all_reduce=3)
    twins.check_gradients()


@pytest.mark.ranks(4, sanitize=True)
@pytest.mark.parametrize("setter", ["set_requires_gradient_sync", "set_requires_all_reduce"])
def test_a_unit_that_the_last_microbatch_skips_is_still_reduced(world, setter):
    twins = Twins(world, Net(1)).shard(mesh=world.mesh(replicate=2, shard=2))
    getattr(twins.model, setter)(False)
    twins.backward()
    getattr(twins.model, setter)(True)
    twins.backward(lambda model, x, rank: model(x, lambda net, x: net.blocks[0](x)).mean())
    twins.check_gradients()


@on_two
@either_recurse
@pytest.mark.parametrize("value", [True, False])
def test_set_reshard_after_forward(world, recurse, value):
    twins = Twins(world).shard(reshard_after_forward=not value)
    twins.model.set_reshard_after_forward(value, recurse)
    resharding = value + 2 * (value == recurse)
    counted(twins).assert_counts(all_gather=3 + resharding, reduce_scatter=3)
    twins.check_gradients()


@on_two
@either_recurse
def test_set_reshard_after_backward(world, recurse):
    twins = Twins(world).shard()
    twins.model.set_reshard_after_backward(False, recurse)
    counted(twins).assert_counts(all_gather=5, reduce_scatter=3)
    twins.model.set_reshard_after_backward(True)
    counted(twins).assert_counts(all_gather=2 if recurse else 4, reduce_scatter=3)
    twins.check_gradients()


@sanitized_on_two
def test_set_is_last_backward(world, monkeypatch):
    twins = Twins(world).shard()
    waits = []
    streams = twins.model._hsdp_scheduler.streams
    wait = streams.wait_for_gradients
    monkeypatch.setattr(streams, "wait_for_gradients", lambda: waits.append(wait()))
    for is_last in (False, False, True):
        twins.model.set_is_last_backward(is_last)
        counted(twins).assert_counts(all_gather=5, reduce_scatter=3)
        assert len(waits) == is_last
    twins.check_gradients()


@on_two
def test_set_gradient_divide_factor(world):
    twins = Twins(world).shard()
    twins.model.set_gradient_divide_factor(8)
    counted(twins).assert_counts(all_gather=5, reduce_scatter=3)
    for param in twins.reference.head.parameters():
        param.grad /= 4
    twins.check_gradients()


@sanitized_on_two
@pytest.mark.parametrize("explicit", [False, True])
def test_prefetch_order(world, explicit):
    twins = Twins(world, Net(3)).shard()
    blocks = twins.model.blocks
    if explicit:
        blocks[0].set_modules_to_forward_prefetch(blocks[1:])
        blocks[2].set_modules_to_backward_prefetch([blocks[1], blocks[0]])
    gathers_so_far = []

    def note(*_):
        gathers_so_far.append(sum(record.kind == "all_gather" for record in comm.records))

    def note_both_ways(module, args, output):
        note()
        output.register_hook(note)

    for block in blocks:
        block.up.register_forward_hook(note_both_ways)
    with CommMode() as comm:
        twins.backward()
    assert gathers_so_far == ([4, 4, 4, 7, 7, 7] if explicit else [2, 3, 4, 6, 7, 7])
    twins.check_gradients()


@sanitized_on_two
def test_a_prefetch_that_is_never_used_is_freed(world):
    twins = Twins(world).shard()
    twins.model.set_modules_to_forward_prefetch(twins.model.blocks)
    twins.model.blocks[0].set_modules_to_backward_prefetch([twins.model.blocks[1]])
    twins.train(lambda model, x, rank: model(x, lambda net, x: net.blocks[0](x)).square().mean())


@sanitized_on_two
@pytest.mark.parametrize("async_op", [False, True])
def test_unshard_and_reshard(world, async_op):
    twins = Twins(world).shard()
    model = twins.model
    with CommMode() as comm:
        handle = model.unshard(async_op=async_op)
        assert (handle is not None) == async_op
        if async_op:
            handle.wait()
        model.unshard()
    comm.assert_counts(all_gather=1)
    assert_close(model.head.weight, twins.reference.head.weight)
    assert is_sharded(model.blocks)
    gathered = model.head.weight
    model.reshard()
    assert is_sharded(model)
    assert gathered.untyped_storage().nbytes() == 0
    handle = model.unshard(async_op=True)
    counted(twins).assert_counts(all_gather=4, reduce_scatter=3)
    handle.wait()
    twins.check_gradients()


@on_two
def test_zero_grad_forgets_unreduced_gradients(world):
    twins = Twins(world).shard()
    twins.backward()
    twins.model.set_requires_gradient_sync(False)
    twins.backward()
    twins.model.unshard()
    twins.model.zero_grad()
    twins.reference.zero_grad()
    twins.model.set_requires_gradient_sync(True)
    twins.train(steps=1)


@sanitized_on_two
def test_a_hold_allows_a_split_backward_and_reduces_once(world):
    twins = Twins(world).shard()
    for rank in range(world.size):
        for seed in range(2):
            (twins.reference(batch(world, rank, seed)).sum() / world.size).backward()
    hold, second_hold = hold_unsharded(twins.model), hold_unsharded(twins.model.blocks[:1])
    with CommMode() as comm:
        inputs = [batch(world, seed=seed).requires_grad_() for seed in range(2)]
        losses = [twins.model(x).sum() for x in inputs]
        for x, loss in zip(inputs, losses, strict=True):
            loss.backward(inputs=[x], retain_graph=True)
        for loss in losses:
            loss.backward(inputs=list(twins.model.parameters()))
        comm.assert_counts(all_gather=3)
        hold.release()
        comm.assert_counts(all_gather=3, reduce_scatter=2)
        second_hold.wait()
        hold.wait()
    comm.assert_counts(all_gather=3, reduce_scatter=3)
    twins.check_gradients()
    twins.step()

    hold = hold_unsharded(twins.model)
    twins.model(batch(world)).sum().backward()
    hold.abort()
    twins.train(steps=1)


@pytest.mark.ranks(1)
def test_bad_setter_arguments(world):
    model = shard_blocks(Net())
    for name, argument in [
        ("set_requires_gradient_sync", "requires_grad_sync"),
        ("set_requires_all_reduce", "requires_all_reduce"),
        ("set_reshard_after_forward", "reshard_after_forward"),
        ("set_reshard_after_backward", "reshard_after_backward"),
    ]:
        for bad in (1, None, "yes"):
            with pytest.raises(ValueError, match=f"{argument} must be bool"):
                getattr(model, name)(**{argument: bad})
            with pytest.raises(ValueError, match="recurse must be bool"):
                getattr(model, name)(True, recurse=bad)
    with pytest.raises(ValueError, match="is_last_backward must be bool"):
        model.set_is_last_backward(0)
    for bad in (0, -1.0, float("inf"), float("nan"), "2", True):
        with pytest.raises(ValueError, match="factor must be"):
            model.set_gradient_divide_factor(bad)
    for setter in (model.set_modules_to_forward_prefetch, model.set_modules_to_backward_prefetch):
        for bad in ([nn.Linear(1, 1)], fully_shard(nn.Linear(1, 1)), [torch.ones(1)]):
            with pytest.raises(ValueError, match="that fully_shard returned"):
                setter(bad)
