# Tensor parallelism and expert parallelism over the same 2 ranks.
fully_shard_parallel_size: auto
expert_parallel_size: 2
expert_fully_shard_parallel_size: auto
expert_tensor_parallel_size: 1
tensor_parallel_size: 2
ulysses_parallel_size: 1
ring_attention_size: 1
pipeline_parallel_size: 1
keep_weights_gathered: auto
