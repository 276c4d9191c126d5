# DDP: the model and the optimizer are replicated on every rank.
fully_shard_parallel_size: 1
expert_parallel_size: 1
expert_fully_shard_parallel_size: 1
expert_tensor_parallel_size: 1
tensor_parallel_size: 1
ulysses_parallel_size: 1
ring_attention_size: 1
pipeline_parallel_size: 1
keep_weights_gathered: true
