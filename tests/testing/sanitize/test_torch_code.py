"""Torch's own stream code is clean under `sanitize`, and stops being so without its waits."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from hyper_parallel.testing import RankFailure, run_ranks


def train(world, axes, tolerance=1e-5, **options):
    reference = torch.nn.Sequential(*(torch.nn.Linear(5, 5) for _ in range(3))).to(world.device)
    model, mesh = copy.deepcopy(reference), world.mesh(**axes)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (reference, model)]
    for step in torch.randn(2, 2, world.size, 5, device=world.device):
        for batch in step:
            reference(batch).square().mean().backward()
            model(batch[world.rank : world.rank + 1]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model(batch).float(), reference(batch), rtol=0, atol=tolerance)


@pytest.mark.ranks(4, sanitize=True)
@pytest.mark.parametrize("axes", [{"shard": 4}, {"replicate": 2, "shard": 2}], ids=["fsdp", "hsdp"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"offload_policy": CPUOffloadPolicy()},
        {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32), "tolerance": 2e-2},
    ],
    ids=["plain", "offload", "mixed"],
)
def test_fsdp2_is_clean(world, axes, options):
    train(world, axes, **options)


@pytest.mark.parametrize("wait", ["wait_stream", "wait_event"])
def test_fsdp2_races_without_its_waits(wait):
    def without_waits(world):
        setattr(torch.cpu.Stream, wait, lambda *args: None)
        train(world, {"shard": 2})

    with pytest.raises(RankFailure, match=r"(?s)^race: .*from _fsdp_.*Missing: "):
        run_ranks(without_waits, 2, sanitize=True)


@pytest.mark.ranks(2, sanitize=True)
def test_compiled_collectives_are_clean(world):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def doubled_sum(x):
        return funcol.all_reduce(x * 2, "sum", dist.group.WORLD) + torch.ones(2, device=x.device)

    assert doubled_sum(torch.full((2,), world.rank + 1.0, device=world.device)).tolist() == [7, 7]


@pytest.mark.ranks(2)
def test_memory_and_pinning_in_a_rank(world):
    shard = torch.ones(512, device=world.device)
    with world.memory() as memory:
        whole = funcol.wait_tensor(funcol.all_reduce(shard, "sum", dist.group.WORLD))
        host = torch.empty(512, pin_memory=True).copy_(whole)
    assert memory.peak_bytes == 2048
    assert host.is_pinned() and host.sum() == 1024
