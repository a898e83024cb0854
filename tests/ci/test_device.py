"""`tox -e gpu` and `npu` require this test, so an agent with no device cannot pass by skipping."""

import pytest
import torch
import torch.distributed as dist


@pytest.mark.ranks(1)
def test_one_device_computes_and_communicates(world):
    values = torch.arange(3.0, device=world.device) * 2
    dist.all_reduce(values)
    assert values.tolist() == [0, 2, 4]
