"""The built-in sharding rules. Importing a module registers its rules."""

from . import batch_norm, indexing, losses, matmul, neural, pointwise, random, reduction, views

__all__ = [
    "batch_norm",
    "indexing",
    "losses",
    "matmul",
    "neural",
    "pointwise",
    "random",
    "reduction",
    "views",
]
