# @package _global_
# LoRA on Qwen3-30B-A3B, on one H100. Give it `data.path`: prepared conversations.
defaults:
  - override /model: qwen3_30b_a3b
  - override /data: tokens
  - override /lora: all
  - override /recompute_plan: full
  - override /cluster: h100

cluster:
  nodes: 1
  devices_per_node: 1
model:
  path: Qwen/Qwen3-30B-A3B
lora:
  rank: 8
  alpha: 16
data:
  path: corpus
  eval_fraction: 0.01
train:
  steps: 500
  seq_length: 4096
  global_batch_size: 16
  micro_batch_size: 2
optimizer:
  weight_decay: 0.0
schedule:
  warmup_steps: 20
checkpoint:
  every: 100
