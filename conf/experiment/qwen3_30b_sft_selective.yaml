# @package _global_
# Fine-tunes all of Qwen3-30B-A3B on 8 H100, with only selective recompute. Give it `data.path`: prepared conversations.
defaults:
  - qwen3_30b_sft
  - override /recompute_plan: selective

train:
  micro_batch_size: 4
optimizer:
  master_dtype: bf16
  state_dtype: int8
