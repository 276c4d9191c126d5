# The default: every weight sharded over all ranks.
fully_shard_parallel_size: auto
expert_parallel_size: 1
expert_fully_shard_parallel_size: auto
keep_weights_gathered: auto
