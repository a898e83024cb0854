"""Checks for training that communicates correctly and computes the wrong numbers."""

from hyper_parallel.testing.numerics.activations import compare_activations
from hyper_parallel.testing.numerics.divergence import Divergence
from hyper_parallel.testing.numerics.parity import assert_parity
from hyper_parallel.testing.numerics.replicas import assert_replicated

__all__ = ["Divergence", "assert_parity", "assert_replicated", "compare_activations"]
