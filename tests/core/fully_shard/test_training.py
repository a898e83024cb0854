"""Gradients, parameters and optimizer state against one process."""

import dataclasses
import types
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from hyper_parallel import (
    CPUOffloadPolicy,
    HSDPModule,
    Replicate,
    Shard,
    clip_grad_norm_,
    fully_shard,
    register_fsdp_forward_method,
)
from hyper_parallel.testing import CommMode
from tests.core.fully_shard.helpers import WIDTH, Block, Net, Twins, batch, is_sharded, whole

on_two = pytest.mark.ranks(2)


def routed(route):
    return lambda model, x, rank: model(x, route).square().mean()


def count_step(twins, loss):
    with CommMode() as comm:
        twins.backward(loss)
    twins.check_gradients()
    twins.step()
    return comm


@pytest.mark.ranks(1, 3, sanitize=True)
def test_fsdp(world):
    twins = Twins(world).shard()
    assert isinstance(twins.model, HSDPModule)
    assert isinstance(twins.model, Net)
    assert twins.model.head.weight.placements == (Shard(0),)
    assert len(twins.model.head.weight.to_local()) == [2, world.rank < 2][world.size > 1]
    twins.train()


@pytest.mark.ranks(4, sanitize=True)
@pytest.mark.parametrize("replicas", [2, 4])
def test_hsdp(world, replicas):
    twins = Twins(world, Net(1)).shard(mesh=world.mesh(replicate=replicas, shard=-1))
    assert twins.model.head.weight.placements == (Replicate(), Shard(0))
    twins.train()


@pytest.mark.ranks(3)
def test_a_mesh_whose_ranks_are_out_of_order(world):
    Twins(world).shard(mesh=DeviceMesh(world.device.type, [2, 0, 1])).train()


class Soup(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.params = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        return sum((param * x.mean()).sin().sum() for param in self.params)


@pytest.mark.ranks(3)
def test_any_shapes_on_any_dims(world):
    shapes = st.lists(st.integers(0, 4), max_size=3).map(tuple)

    @settings(max_examples=10)
    @given(st.lists(shapes, min_size=1, max_size=3), st.integers(0, 2))
    def run(chosen, dim):
        torch.manual_seed(0)
        twins = Twins(world, Soup(chosen))
        fully_shard(twins.model, shard_placement_fn=lambda p: Shard(dim) if p.ndim > dim else None)
        for param in twins.model.parameters():
            expected = Shard(dim if param.ndim > dim else 0) if param.ndim else Replicate()
            assert param.placements == (expected,)
        twins.train(steps=1)

    run()


@pytest.mark.ranks(1, 3, sanitize=True)
@pytest.mark.parametrize("pin_memory", [True, False])
def test_cpu_offload(world, pin_memory):
    twins = Twins(world, Net(1)).shard(offload_policy=CPUOffloadPolicy(pin_memory))
    twins.backward()
    twins.backward()
    for param in twins.model.parameters():
        for local in (param.to_local(), param.grad.to_local()):
            assert local.is_cpu
            assert local.is_pinned() == pin_memory or not local.numel()
    twins.train(steps=1)


@on_two
@pytest.mark.parametrize("as_list", [False, True])
def test_tied_weights(world, as_list):
    model = Net(3)
    model.blocks[2].up.weight = model.blocks[0].up.weight
    twins = Twins(world, model)
    fully_shard(model.blocks[1])
    if as_list:
        members = [model.blocks[0], model.blocks[2]]
        assert fully_shard(members) is members
    fully_shard(model)
    assert model.blocks[2].up.weight is model.blocks[0].up.weight
    comm = count_step(twins, lambda model, x, rank: model(x).square().mean())
    comm.assert_counts(all_gather=3 + 2 * as_list, reduce_scatter=2 + as_list)
    twins.train(steps=1)


@on_two
@pytest.mark.parametrize("reshard", [None, True])
def test_a_list_as_the_root(world, reshard):
    twins = Twins(world, nn.Sequential(Block(), Block()))
    fully_shard(list(twins.model), reshard_after_forward=reshard)
    comm = count_step(twins, lambda model, x, rank: model(x).square().mean())
    comm.assert_counts(all_gather=2 if reshard else 1, reduce_scatter=1)
    twins.train(steps=1)


@on_two
def test_a_list_member_called_after_the_root(world):
    twins = Twins(world)
    fully_shard([twins.model.blocks[1], twins.model.head])
    fully_shard(twins.model)

    def loss(model, x, rank):
        hidden = model(x, lambda net, x: net.blocks[1](net.blocks[0](x)))
        return sum(model.head(chunk).square().mean() for chunk in hidden.chunk(2))

    twins.train(loss)


@on_two
def test_units_with_no_sharded_root(world):
    twins = Twins(world, nn.Sequential(Block(), nn.Linear(WIDTH, 3), nn.ReLU(inplace=True)))
    fully_shard(twins.model[0])
    fully_shard(twins.model[1])
    twins.train()


@on_two
def test_frozen_parameters(world):
    model = Net(3)
    model.blocks[0].requires_grad_(False)
    model.blocks[2].requires_grad_(False)
    model.blocks[1].up.bias.requires_grad = False
    twins = Twins(world, model).shard()
    comm = count_step(twins, lambda model, x, rank: model(x).square().mean())
    comm.assert_counts(all_gather=6, reduce_scatter=2)
    assert is_sharded(model)
    for net in (twins.reference, model):
        net.requires_grad_(True)
        net.head.requires_grad_(False)
    twins.train()


@on_two
def test_freezing_and_thawing_while_the_root_is_gathered(world):
    def as_a_critic(model, x, rank):
        model.head.requires_grad_(False)
        loss = model(x).square().mean()
        model.head.requires_grad_(True)
        return loss

    twins = Twins(world, Net(1)).shard()
    twins.backward(as_a_critic)
    twins.backward()
    twins.check_gradients()
    twins.step()
    for model in (twins.reference, twins.model):
        model(batch(world))
        model.head.bias.requires_grad = False
    twins.train(steps=1)


@on_two
def test_ignored_parameters_are_left_alone(world):
    twins = Twins(world)
    bias = twins.model.head.bias
    twins.shard(ignored_params={bias})
    assert twins.model.head.bias is bias
    for model in (twins.reference, twins.model):
        model(batch(world)).square().mean().backward()
    assert_close(bias.grad, twins.reference.head.bias.grad)


@pytest.mark.ranks(4, sanitize=True)
@pytest.mark.parametrize(("replicas", "rows"), [(2, 1), (1, 40000)])
def test_parameters_unused_on_some_ranks_or_all(world, replicas, rows):
    model = Net(1)
    model.never_used = nn.Parameter(torch.ones(rows, WIDTH))
    model.gains = nn.ParameterList(torch.randn(WIDTH) for _ in range(4))
    twins = Twins(world, model).shard(mesh=world.mesh(replicate=replicas, shard=-1))

    def loss(model, x, rank):
        # Gain 2 is never used; gain 3 has a gradient of -0.0 on one rank.
        def route(net, x):
            output = net.head(net.blocks[0](x * net.gains[rank == 1])).square().mean()
            return output + (net.gains[3] * -0.0).sum() if rank == 0 else output

        return model(x, route)

    twins.backward(loss)
    assert model.gains[2].grad is None
    twins.train(loss, steps=1)


@pytest.mark.ranks(3, sanitize=True)
def test_a_whole_unit_unused_on_some_ranks(world):
    def loss(model, x, rank):
        def route(net, x):
            branches = [block(x) for block in net.blocks]
            return net.head(branches[rank == 1])

        return model(x, route).square().mean()

    Twins(world, Net(3)).shard().train(loss, steps=1)


@pytest.mark.ranks(2, sanitize=True)
@pytest.mark.parametrize("prefetch", [False, True])
def test_a_parameter_before_frozen_units_is_used_on_one_rank(world, prefetch):
    model = Net().requires_grad_(False)
    model.gain = nn.Parameter(torch.randn(WIDTH))
    model.head.requires_grad_(True)
    twins = Twins(world, model).shard()
    model.blocks[0].set_modules_to_forward_prefetch(model.blocks[1:] if prefetch else [])

    def loss(model, x, rank):
        def route(net, x):
            return net.head(net.blocks[1](net.blocks[0](x if rank else x * net.gain)))

        return model(x, route).square().mean()

    twins.train(loss, steps=1)


@pytest.mark.ranks(4)
def test_a_unit_that_passes_its_input_through_on_one_rank(world):
    model = Net(0)
    model.blocks.append(Net(0))
    twins = Twins(world, model).shard(reshard_after_forward=2)

    def loss(model, x, rank):
        def inner(net, x):
            return x + net.head(x).sum() if rank else x

        return model(x, lambda net, x: net.head(net.blocks[0](x, inner))).square().mean()

    twins.train(loss, steps=1)


class Scorer(Net):
    def score(self, x):
        return self.head(x) * self(x)


@on_two
def test_another_method_as_a_forward(world):
    twins = Twins(world, Scorer(1)).shard()
    for model in (twins.reference, twins.model):
        register_fsdp_forward_method(model, "score")
    with pytest.raises(ValueError, match="does not have a method rank"):
        register_fsdp_forward_method(twins.model, "rank")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        twins.model.score(batch(world, width=1))
    assert is_sharded(twins.model)
    comm = count_step(twins, lambda model, x, rank: model.score(x).mean())
    comm.assert_counts(all_gather=3, reduce_scatter=2)


@pytest.mark.ranks(2)
def test_any_graph_that_the_ranks_use_in_their_own_ways(world):
    # A call: which block, which earlier value it reads, and which ranks' losses use its result.
    call = st.tuples(st.integers(0, 2), st.integers(0, 4), st.sets(st.integers(0, 1)))
    forward = st.lists(call, min_size=1, max_size=5)

    @settings(max_examples=12)
    @given(st.lists(forward, min_size=1, max_size=2), st.booleans(), st.booleans(), st.booleans())
    def run(forwards, as_list, reshard, freeze):
        torch.manual_seed(0)
        twins = Twins(world, Net(3).requires_grad_(not freeze))
        for net in (twins.reference, twins.model):
            net.head.requires_grad_(True)
            net.blocks[0].requires_grad_(True)
        blocks = list(twins.model.blocks)
        for unit in [blocks[1], blocks[::2]] if as_list else blocks:
            fully_shard(unit, reshard_after_forward=reshard)
        fully_shard(twins.model)

        def route(net, x, calls, rank):
            values, used = [x, x + net.head.bias[0] if rank else x], x
            for block, source, users in calls:
                values.append(net.blocks[block](values[source % len(values)]))
                used = used + values[-1] if rank in users else used
            return net.head(used).square().mean()

        def loss(model, x, rank):
            return sum(model(x, partial(route, calls=calls, rank=rank)) for calls in forwards)

        with CommMode() as comm:
            twins.backward(loss)
        assert len(comm.where(kind="reduce_scatter").records) <= 4
        twins.check_gradients()

    run()


@on_two
@pytest.mark.parametrize(("order", "gathers"), [([0, 1, 0], 7), ([0, 0, 1], 6)])
def test_a_module_called_twice(world, order, gathers):
    def route(net, x):
        for index in order:
            x = net.blocks[index](x)
        return net.head(x)

    twins = Twins(world).shard()
    count_step(twins, routed(route)).assert_counts(all_gather=gathers, reduce_scatter=3)
    twins.train(routed(route), steps=1)


@on_two
def test_several_forwards_before_one_backward(world):
    def loss(model, x, rank):
        model.kept = model(x + 2)  # A graph that takes no part must not delay the reduction.
        return (model(x) * model(x + 1)).mean()

    twins = Twins(world).shard()
    count_step(twins, loss).assert_counts(all_gather=11, reduce_scatter=3)
    twins.train(loss, steps=1)


@on_two
def test_several_backwards_in_any_order(world):
    twins = Twins(world).shard()
    for model, ranks in [(twins.reference, range(world.size)), (twins.model, [world.rank])]:
        for rank in ranks:
            first, second = (model(batch(world, rank, seed)) / len(ranks) for seed in range(2))
            first.sum().backward(retain_graph=True)
            second.sum().backward()
            first.mean().backward()
    twins.check_gradients()


@dataclasses.dataclass(frozen=True)
class Result:
    value: torch.Tensor
    label: str = "x"


class Packed(Block):
    def __init__(self, pack):
        super().__init__()
        self.pack = pack

    def forward(self, x):
        return self.pack(super().forward(x))


@on_two
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda y: {"a": [None, (y, y.argmax())]}, lambda out: out["a"][1][0]),
        (Result, lambda out: out.value),
        (lambda y: y.max(0), lambda out: out.values),
        (lambda y: types.SimpleNamespace(y=y), lambda out: out.y),
        (lambda y: y.view(-1), lambda out: out.mul_(2)),
    ],
    ids=["dict", "dataclass", "named tuple", "object", "view changed in place"],
)
def test_outputs(world, pack, unpack):
    model = Net(0)
    model.blocks.append(Packed(pack))
    twins = Twins(world, model).shard(reshard_after_forward=True)

    def loss(model, x, rank):
        def route(net, x):
            return pack(net.head(unpack(net.blocks[0](x)).view(-1, WIDTH)))

        return unpack(model(x, route)).square().mean()

    twins.train(loss, steps=1)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(4, WIDTH))

    def forward(self, x):
        return self.table[: x.shape[1]]


class WithAuxiliaryLoss(Block):
    def forward(self, x):
        output = super().forward(x)
        self.auxiliary = self.up(x).square().mean()
        return output


@on_two
def test_outputs_that_are_weights_and_losses_kept_aside(world):
    model = Net(0)
    model.blocks.extend([Positions(), WithAuxiliaryLoss()])

    def route(net, x):
        return net.head(net.blocks[1](x + net.blocks[0](x))) + net.blocks[1].auxiliary

    Twins(world, model).shard().train(routed(route))


@on_two
def test_recurrent_and_sparse_layers(world):
    model = Net(0)
    model.blocks.extend([nn.GRU(WIDTH, WIDTH), nn.Embedding(7, WIDTH, sparse=True)])
    twins = Twins(world, model).shard()
    twins.reference.blocks[1].sparse = False
    twins.train(routed(lambda net, x: net.head(net.blocks[0](net.blocks[1](x.argmax(2)))[0])))


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


@on_two
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["inside", "each", "both", "root"])
def test_activation_checkpointing(world, where, reentrant):
    def run(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    model = Net()
    if where == "inside":
        model.blocks = nn.ModuleList([Checkpointed(), Checkpointed()])
        for block in model.blocks:
            block.reentrant = reentrant
    routes = {
        "each": lambda net, x: net.head(run(net.blocks[1], run(net.blocks[0], x))),
        "both": lambda net, x: net.head(run(nn.Sequential(*net.blocks), x)),
    }

    def loss(model, x, rank):
        x.requires_grad_()
        return (run(model, x) if where == "root" else model(x, routes.get(where))).square().mean()

    twins = Twins(world, model).shard()
    comm = count_step(twins, loss)
    comm.assert_counts(all_gather=5, reduce_scatter=3)
    assert is_sharded(model)
    twins.train(loss, steps=1)


@on_two
def test_gradient_penalty(world):
    def loss(model, x, rank):
        output = model(x.requires_grad_()).square().mean()
        (slope,) = torch.autograd.grad(output, x, create_graph=True)
        return output + slope.square().sum() + model(x + 1).mean()

    twins = Twins(world).shard()
    count_step(twins, loss).assert_counts(all_gather=5, reduce_scatter=3)
    assert is_sharded(twins.model)


@on_two
def test_a_loss_made_of_gradients_alone(world):
    def loss(model, x, rank):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().sum()

    twins = Twins(world, nn.Linear(WIDTH, 2, bias=False))
    fully_shard(twins.model)
    twins.train(loss)


@on_two
def test_a_loss_on_what_an_earlier_hook_kept(world):
    def loss(model, x, rank):
        model(x)
        return model.kept.square().mean()

    twins = Twins(world, Block())
    for model in (twins.reference, twins.model):
        model.register_forward_hook(lambda module, _, output: setattr(module, "kept", output))
    fully_shard(twins.model, reshard_after_forward=True)
    twins.train(loss, steps=1)


@on_two
def test_sharding_for_inference_only(world):
    with torch.inference_mode():
        twins = Twins(world).shard(reshard_after_forward=False)
        for _ in range(2):
            assert_close(twins.model(batch(world)), twins.reference(batch(world)))


@on_two
def test_under_autocast(world):
    def loss(model, x, rank):
        with torch.autocast(world.device.type, torch.bfloat16):
            model(x)  # Autocast keeps the weights that it casts here, for the next call.
            return model(x).float().sum()

    twins = Twins(world).shard()
    twins.backward(loss)
    twins.check_gradients()


@on_two
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("reshard", [None, False])
def test_evaluation_never_leaves_stale_weights(world, mode, reshard):
    twins = Twins(world).shard(reshard_after_forward=reshard)
    twins.step(fused=True)

    def evaluate():
        with mode():
            assert_close(twins.model(batch(world)), twins.reference(batch(world)))

    for _ in range(2):
        evaluate()
        twins.backward()
        evaluate()
        twins.step()
    evaluate()
    assert is_sharded(twins.model) == (reshard is None and mode is not torch.enable_grad)
    with torch.no_grad():
        for optimizer in twins.optimizers:
            optimizer.param_groups[0]["params"][-1].mul_(2)
    evaluate()


@pytest.mark.ranks(4)
def test_clipping(world):
    twins = Twins(world).shard(mesh=world.mesh(replicate=2, shard=2))
    twins.backward()
    expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.01)
    assert_close(clip_grad_norm_(twins.model, 0.01), expected)
    twins.check_gradients()
    twins.backward()
    expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.01)
    assert_close(whole(nn.utils.clip_grad_norm_(twins.model.parameters(), 0.01)), expected)
    twins.check_gradients()


@on_two
def test_clipping_while_units_are_gathered(world):
    twins = Twins(world, Net(1)).shard()
    twins.model.set_reshard_after_backward(False)
    twins.backward()
    expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.01)
    assert_close(clip_grad_norm_(twins.model.parameters(), 0.01), expected)
    twins.model.state_dict()  # Reshards.
    twins.check_gradients()


@pytest.mark.ranks(2)
def test_under_torch_compile(world):
    twins = Twins(world)
    before, after = twins.model.blocks
    before.compile(backend="eager", fullgraph=True)
    twins.shard()
    after.compile(backend="eager", fullgraph=True)

    def route(net, x):
        for block in net.blocks:  # Each recomputation ends with an exception.
            x = checkpoint(block, x, use_reentrant=False)
        return net.head(x)

    twins.train(routed(route))


@on_two
def test_an_optimizer_in_backward(world):
    twins = Twins(world).shard()

    def descend(param):
        param.detach().sub_(param.grad)
        param.grad = None

    for param in twins.model.parameters():
        param.register_post_accumulate_grad_hook(descend)
    for _ in range(2):
        twins.backward()
        for _, expected, found in twins.pairs():
            descend(expected)
            assert_close(whole(found), expected)
