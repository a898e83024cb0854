"""Shard shapes, gradient clipping and differentiable collectives. See docs/utils.md."""

from hyper_parallel._lazy import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__,
    {
        ".shape_utils": """
            compute_local_shape_and_global_offset
            compute_local_shape_and_global_offset_by_ceil_chunk
        """,
        ".clip_grad": "clip_grad_norm_",
        ".communication": """
            differentiable_all_gather_concat differentiable_all_to_all
            differentiable_all_to_all_single differentiable_all_to_all_single_async
            wait_async_tensor differentiable_all_reduce differentiable_reduce_scatter
            differentiable_variable_all_gather exchange_splits_via_all_to_all
            gather_counts_via_all_gather p2p_exchange get_device_handle get_group_local_rank
            EXISTING_COMM_GROUPS
        """,
    },
)
