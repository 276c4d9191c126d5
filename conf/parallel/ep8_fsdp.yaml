# Expert parallelism over 8 ranks, and FSDP for everything else.
fully_shard_parallel_size: auto
expert_parallel_size: 8
expert_fully_shard_parallel_size: auto
expert_tensor_parallel_size: 1
tensor_parallel_size: 1
ulysses_parallel_size: 1
ring_attention_size: 1
pipeline_parallel_size: 1
keep_weights_gathered: auto
