import pytest

from examples.deadlock import train


@pytest.mark.ranks(4, expect="deadlock", backends=["fake"])
def test_logging_on_one_rank_deadlocks(world):
    train()
