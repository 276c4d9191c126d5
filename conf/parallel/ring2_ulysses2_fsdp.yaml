# Context parallelism over 4 ranks: Ulysses within pairs, and ring attention between them.
fully_shard_parallel_size: auto
expert_parallel_size: 1
expert_fully_shard_parallel_size: auto
expert_tensor_parallel_size: 1
tensor_parallel_size: 1
ulysses_parallel_size: 2
ring_attention_size: 2
pipeline_parallel_size: 1
keep_weights_gathered: auto
