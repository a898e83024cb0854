import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel import HSDPModule, MixedPrecisionPolicy, Replicate, Shard, fully_shard
from tests.core.fully_shard.helpers import Block, Net, Twins, batch, is_sharded, shard_blocks

pytestmark = pytest.mark.ranks(2)


def test_a_refused_call_changes_nothing(world):
    twins = Twins(world)
    for message, options in [
        ("mesh must be a DeviceMesh", {"mesh": "dp"}),
        ("mesh must be a DeviceMesh", {"mesh": world.mesh(a=1, b=1, c=2)}),
        ("reshard_after_forward must be", {"reshard_after_forward": 3}),
        ("reshard_after_forward must be", {"reshard_after_forward": "yes"}),
        ("mp_policy must be", {"mp_policy": torch.bfloat16}),
        ("offload_policy must be", {"offload_policy": True}),
        ("ignored_params must hold", {"ignored_params": ["head.weight"]}),
        ("'blocks.0.up.bias': shard_placement_fn", {"shard_placement_fn": lambda p: Shard(1)}),
        ("'blocks.0.up.weight': shard_placement_fn", {"shard_placement_fn": lambda p: Replicate()}),
    ]:
        with pytest.raises(ValueError, match=message):
            fully_shard(twins.model, **options)
    twins.shard().train(steps=1)


def test_what_cannot_be_sharded(world):
    sparse = nn.Linear(2, 2)
    sparse.weight = nn.Parameter(torch.eye(2).to_sparse())
    for message, module in [
        ("takes a module", []),
        ("takes a module", [Block(), "head"]),
        ("ModuleList has no forward", Net().blocks),
        ("'weight': it is not initialised", nn.LazyLinear(2)),
        ("'weight': it is not dense", sparse),
    ]:
        with pytest.raises(ValueError, match=message):
            fully_shard(module)
    with pytest.raises(ValueError, match="param_dtype must be"):
        MixedPrecisionPolicy(param_dtype="bf16")
    first_only = DeviceMesh(world.device.type, [0])
    if world.rank == 1:
        with pytest.raises(ValueError, match="rank 1 is not in the mesh"):
            fully_shard(Block(), mesh=first_only)


def test_sharding_twice_or_from_the_outside_in(world):
    model = fully_shard(Net())
    with pytest.raises(ValueError, match=r"'blocks.0.up.weight'.*already sharded"):
        fully_shard(model)
    with pytest.raises(ValueError, match=r"'weight' is already sharded, as 'head.weight'"):
        fully_shard(model.head)
    model.unshard()
    with pytest.raises(ValueError, match=r"'weight' is already sharded, as 'head.weight'"):
        fully_shard(model.head)


def test_a_weight_tied_across_units(world):
    model = Net()
    model.blocks[1].down.weight = model.blocks[0].down.weight
    fully_shard(model.blocks[0])
    with pytest.raises(ValueError, match=r"'down.weight' is already sharded.*\[embedding, head\]"):
        fully_shard(model.blocks[1])
    with pytest.raises(ValueError, match=r"'blocks.1.down.weight' is already sharded"):
        fully_shard(model)


def test_a_parameter_replaced_by_a_plain_one(world):
    model = shard_blocks(Net())
    model.head.bias = nn.Parameter(torch.zeros(2))
    with pytest.raises(RuntimeError, match=r"'head.bias' was replaced after fully_shard"):
        model(batch(world))


def test_an_optimizer_that_holds_copies_is_refused(world):
    model = Net(0)
    too_early = torch.optim.SGD(model.parameters())
    loss = fully_shard(model)(batch(world)).sum()
    while_gathered = torch.optim.SGD(model.parameters())
    loss.backward()
    for optimizer in (too_early, while_gathered):
        with pytest.raises(RuntimeError, match=r"would never train 'head\.weight'"):
            optimizer.step()


def test_copying_is_refused_but_slicing_works(world):
    model = fully_shard(nn.Sequential(Block(), Block()))
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        copy.deepcopy(model)
    assert type(model[1:]) is nn.Sequential
    assert not isinstance(model[1:], HSDPModule)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_the_model_is_usable_after_an_exception(world, error, phase):
    twins = Twins(world).shard()
    twins.model.blocks[0].set_modules_to_forward_prefetch([twins.model.blocks[1]])

    def fail(*_):
        raise error

    def fail_in_phase(module, args, output):
        fail() if phase == "forward" else output.register_hook(fail)

    with twins.model.blocks[0].up.register_forward_hook(fail_in_phase), pytest.raises(error):
        twins.model(batch(world)).sum().backward()
    assert is_sharded(twins.model) or phase == "backward"
    twins.model.blocks[1].zero_grad()  # The one unit that a failed backward has reduced.
    twins.train()


def test_nothing_outlives_the_model_or_an_abandoned_graph(world):
    model = shard_blocks(Net(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model(batch(world)).sum().backward()
    model(batch(world))
    assert not model._hsdp_scheduler.tapes
    references = [weakref.ref(model), weakref.ref(model.blocks[0].up.weight)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]
