# @package _global_
# Fine-tunes all of Qwen3-30B-A3B on 4 H100, in 6 bytes a parameter. Give it `data.path`: prepared conversations.
defaults:
  - qwen3_30b_sft

cluster:
  devices_per_node: 4
train:
  micro_batch_size: 16
optimizer:
  master_dtype: bf16
  state_dtype: int8
