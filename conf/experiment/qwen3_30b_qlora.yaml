# @package _global_
# LoRA on Qwen3-30B-A3B in 4 bits, on one 24 GB GPU. Give it `data.path`: prepared conversations.
defaults:
  - qwen3_30b_lora
  - override /cluster: rtx4090

lora:
  rank: 4
  alpha: 8
  base_dtype: nf4
train:
  micro_batch_size: 1
