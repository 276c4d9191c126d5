# HSDP: sharded within a node and replicated across nodes.
fully_shard_parallel_size: node
expert_parallel_size: 1
expert_fully_shard_parallel_size: node
expert_tensor_parallel_size: 1
tensor_parallel_size: 1
ulysses_parallel_size: 1
ring_attention_size: 1
pipeline_parallel_size: 1
keep_weights_gathered: auto
