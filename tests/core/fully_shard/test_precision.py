import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hyper_parallel import MixedPrecisionPolicy, fully_shard
from hyper_parallel.core.fully_shard import hold_unsharded
from hyper_parallel.testing import CommMode
from tests.core.fully_shard.helpers import Net, Twins, batch, shard_blocks

pytestmark = pytest.mark.ranks(2)
BF16_WITH_FP32_SUMS = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@pytest.mark.parametrize("accumulate", ["synced", "unsynced", "held"])
def test_bfloat16_compute_with_float32_sums(world, accumulate):
    model = Net().to(world.device)
    narrow = copy.deepcopy(model).bfloat16()
    expected = [torch.zeros_like(param) for param in model.parameters()]
    shard_blocks(model, mp_policy=BF16_WITH_FP32_SUMS)
    hold = hold_unsharded(model if accumulate == "held" else [])
    for seed in range(3):
        for rank in range(world.size):
            loss = narrow(batch(world, rank, seed).bfloat16()).sum()
            grads = torch.autograd.grad(loss, list(narrow.parameters()))
            for total, grad in zip(expected, grads, strict=True):
                total += grad.float() / world.size
        model.set_requires_gradient_sync(accumulate != "unsynced" or seed == 2)
        with CommMode() as comm:
            model(batch(world, seed=seed)).sum().backward()
        for record in comm.records:
            assert record.dtype == (
                torch.bfloat16 if record.kind == "all_gather" else torch.float32
            )
    hold.wait()
    assert_close([param.grad.full_tensor() for param in model.parameters()], expected)


def test_input_and_output_casts(world):
    seen = []

    def route(net, x):
        seen.append((x["x"].dtype, x["n"].dtype, net.head.weight.dtype))
        return {"y": net.head.weight.sum()}

    inputs = {"x": batch(world), "n": torch.arange(2)}
    for cast in (True, False):
        policy = MixedPrecisionPolicy(torch.bfloat16, None, torch.float16, cast)
        assert fully_shard(Net(0), mp_policy=policy)(inputs, route)["y"].dtype == torch.float16
    assert inputs["x"].dtype == torch.float32
    assert [dtypes[0] for dtypes in seen] == [torch.bfloat16, torch.float32]
    assert {dtypes[1:] for dtypes in seen} == {(torch.int64, torch.bfloat16)}


def test_float16_gradients_do_not_overflow_in_the_sum(world):
    model = fully_shard(nn.Linear(1, 2), mp_policy=MixedPrecisionPolicy(torch.float16))
    model(torch.full((1, 1), 60000.0, device=world.device)).sum().backward()
    assert model.weight.grad.full_tensor().tolist() == [[60000.0]] * 2


def test_mixed_dtypes_in_one_unit(world):
    model = Net(1)
    model.gain = nn.Parameter(torch.randn(3).bfloat16())
    model.codes = nn.Parameter(torch.tensor([3], dtype=torch.int8), requires_grad=False)
    twins = Twins(world, model)
    fully_shard(model)

    def route(net, x):
        return net.head(net.blocks[0](x)).square().mean() * net.codes[0] + net.gain.sum()

    with CommMode() as comm:
        twins.backward(lambda model, x, rank: model(x, route))
    comm.assert_counts(all_gather=1, reduce_scatter=1)
    twins.check_gradients()


def test_changing_dtype_after_a_step(world):
    twins = Twins(world).shard()
    twins.train(steps=1)
    twins.model(batch(world))
    for model in (twins.reference, twins.model):
        model.bfloat16()
    twins.backward(lambda model, x, rank: model(x.bfloat16()).sum())
    twins.check_gradients()
