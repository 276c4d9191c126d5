# Every rank holds the whole model and optimizer.
fully_shard_parallel_size: 1
expert_parallel_size: 1
expert_fully_shard_parallel_size: 1
keep_weights_gathered: true
