import pytest

from hyper_parallel.testing.sanitize.pinning import simulated_pinning


@pytest.fixture
def pinning():
    with simulated_pinning():
        yield
