"""The reference DTensor, tensor parallelism, `fully_shard`, pipeline and swap optimizer."""
