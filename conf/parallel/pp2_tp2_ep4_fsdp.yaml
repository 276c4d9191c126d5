# 2 pipeline stages of 4 or more ranks, each with tensor parallelism over 2 and expert parallelism over 4.
fully_shard_parallel_size: auto
expert_parallel_size: 4
expert_fully_shard_parallel_size: auto
expert_tensor_parallel_size: 1
tensor_parallel_size: 2
ulysses_parallel_size: 1
ring_attention_size: 1
pipeline_parallel_size: 2
keep_weights_gathered: auto
