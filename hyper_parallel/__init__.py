"""A test harness for distributed PyTorch code, and a reference implementation proved by it."""

from hyper_parallel._lazy import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__,
    {
        ".core.dtensor": """
            DTensor Shard Replicate Partial DeviceMesh init_device_mesh distribute_tensor
            distribute_module local_map register_sharding zeros ones empty full rand randn
            implicit_replication
        """,
        ".core.tensor_parallel": """
            parallelize_module ColwiseParallel RowwiseParallel SequenceParallel
            PrepareModuleInput PrepareModuleOutput PrepareModuleInputOutput ParallelStyle
            loss_parallel
        """,
        ".core.utils": """
            compute_local_shape_and_global_offset
            compute_local_shape_and_global_offset_by_ceil_chunk clip_grad_norm_
            differentiable_all_gather_concat differentiable_all_to_all
            differentiable_all_to_all_single differentiable_all_to_all_single_async
            wait_async_tensor differentiable_all_reduce differentiable_reduce_scatter
            differentiable_variable_all_gather exchange_splits_via_all_to_all
            gather_counts_via_all_gather p2p_exchange get_device_handle get_group_local_rank
            EXISTING_COMM_GROUPS
        """,
        ".core.fully_shard": """
            fully_shard HSDPModule MixedPrecisionPolicy OffloadPolicy CPUOffloadPolicy
            full_state_dict load_full_state_dict FSDPModule register_fsdp_forward_method
        """,
        ".core.pipeline": """
            PipelineStage split_layers ScheduleGPipe Schedule1F1B ScheduleLoopedBFS
            ScheduleInterleaved1F1B ScheduleInterleavedZeroBubble ScheduleZBVZeroBubble
            ScheduleDualPipeV
        """,
        ".core.optimizer": """
            SwapOptimizerConfig validate_state_keys swap_optimizer SwapOptimizer
            is_swap_optimizer is_muon_optimizer Muon ChainedOptimizer
        """,
    },
)
