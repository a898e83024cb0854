"""Optimizer state that lives on the host, Muon for sharded parameters, and chains of optimizers."""

from hyper_parallel.core.optimizer.chained import ChainedOptimizer
from hyper_parallel.core.optimizer.config import SwapOptimizerConfig, validate_state_keys
from hyper_parallel.core.optimizer.muon import Muon
from hyper_parallel.core.optimizer.swap_optimizer import (
    SwapOptimizer,
    is_muon_optimizer,
    is_swap_optimizer,
    swap_optimizer,
)

__all__ = [
    "ChainedOptimizer",
    "Muon",
    "SwapOptimizer",
    "SwapOptimizerConfig",
    "is_muon_optimizer",
    "is_swap_optimizer",
    "swap_optimizer",
    "validate_state_keys",
]
