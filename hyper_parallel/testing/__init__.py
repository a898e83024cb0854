"""Run pytest tests of any `torch.distributed` code on real processes."""

from hyper_parallel._lazy import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__,
    {
        ".findings": "RankFailure",
        ".world": "World current_world",
        ".ranks.api": "run_ranks",
        ".counting": "CommMode CommAssertions checksAssert",
        ".numerics": "Divergence assert_parity assert_replicated compare_activations",
    },
)
