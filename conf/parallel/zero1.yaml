# Weights stay gathered through the step; the optimizer's state is sharded.
fully_shard_parallel_size: auto
expert_parallel_size: 1
expert_fully_shard_parallel_size: auto
keep_weights_gathered: true
