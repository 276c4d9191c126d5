# Experts spread over 2 ranks, and everything else under FSDP.
fully_shard_parallel_size: auto
expert_parallel_size: 2
expert_fully_shard_parallel_size: auto
keep_weights_gathered: auto
