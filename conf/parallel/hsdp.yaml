# Sharded within a node and replicated across nodes.
fully_shard_parallel_size: node
expert_parallel_size: 1
expert_fully_shard_parallel_size: node
keep_weights_gathered: auto
