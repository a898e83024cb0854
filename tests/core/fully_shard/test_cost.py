"""No more collectives, bytes or memory than torch's FSDP2."""

import gc

import pytest
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint

from hyper_parallel import fully_shard
from hyper_parallel.testing import CommMode
from tests.core.fully_shard.helpers import Net, batch, shard_blocks

WIDTH = 16
VOTE_BYTES = 16


@pytest.mark.ranks(2, backends=["fake"])  # A real backend's threads free buffers when they please.
@pytest.mark.parametrize(("frozen", "reentrant"), [(0, None), (0, False), (0, True), (2, None)])
def test_a_step_costs_no_more_than_torchs(world, frozen, reentrant):
    def route(net, x):
        for block in net.blocks:
            x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        return net.head(x).square().mean()

    def cost(shard):
        model = Net(4, WIDTH).to(world.device)
        model.blocks[: 2 * frozen : 2].requires_grad_(False)
        shard_blocks(model, shard, mesh=world.mesh(dp=2))
        x = batch(world, width=WIDTH).requires_grad_()
        model(x, route).backward()
        model.zero_grad()
        gc.collect(1)
        with CommMode() as comm, world.memory() as memory:
            model(x, route).backward()
        return len(comm.records), sum(record.nbytes for record in comm.records), memory.peak_bytes

    (calls, sent, peak), torchs = cost(fully_shard), cost(fsdp.fully_shard)
    assert (calls, sent - frozen * VOTE_BYTES) == torchs[:2]
    assert peak <= torchs[2]
