# @package _global_
# Fine-tunes all of Qwen3-30B-A3B on 8 H100. Give it `data.path`: prepared conversations.
defaults:
  - override /model: qwen3_30b_a3b
  - override /data: tokens
  - override /parallel: fsdp # ep8_fsdp keeps a bf16 copy of the experts, which leaves no headroom
  - override /recompute_plan: full
  - override /cluster: h100

cluster:
  nodes: 1
model:
  path: Qwen/Qwen3-30B-A3B
data:
  path: corpus
  eval_fraction: 0.01
train:
  steps: 1000
  seq_length: 4096
  global_batch_size: 64
  micro_batch_size: 8
optimizer:
  lr: 1.0e-5
  weight_decay: 0.0
schedule:
  warmup_steps: 30
checkpoint:
  every: 250
  keep: 2
