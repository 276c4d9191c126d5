# Experts spread over 4 ranks, and everything else under FSDP.
fully_shard_parallel_size: auto
expert_parallel_size: 4
expert_fully_shard_parallel_size: auto
keep_weights_gathered: auto
