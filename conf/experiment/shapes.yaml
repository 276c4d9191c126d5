# @package _global_
# Learns to name the colour and the shape in a picture, from scratch: see docs/vision.md.
defaults:
  - override /model: tiny_vl
  - override /data: tokens
  - override /optimizer: muon

model:
  hidden_size: 64
  init_std: 0.06
  moe:
    num_experts: 8
    ffn_hidden_size: 64
  vision:
    patch_size: 8
data:
  path: shapes/corpus
train:
  steps: 800
  seq_length: 160
  global_batch_size: 12
  log_every: 100
schedule:
  warmup_steps: 50
eval:
  every: 200
