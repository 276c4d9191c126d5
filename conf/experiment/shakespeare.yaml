# @package _global_
# Tiny Shakespeare on nanoGPT's CPU budget. Give it `data.path`.
defaults:
  - override /data: text

data:
  eval_fraction: 0.1
model:
  num_layers: 4
  moe:
    num_experts: 8
    ffn_hidden_size: 160
train:
  tokens: 1.536e6
  seq_length: 64
  global_batch_size: 24
  log_every: 50
optimizer:
  lr: 2.0e-3
schedule:
  warmup_steps: 50
eval:
  every: 250
  batches: null
