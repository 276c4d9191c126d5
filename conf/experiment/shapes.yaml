# @package _global_
# Learns to name the colour and the shape in a picture, from scratch: see docs/vision.md.
defaults:
  - override /model: tiny_vl
  - override /data: tokens

model:
  hidden_size: 64
  moe:
    num_experts: 8
    ffn_hidden_size: 64
  vision:
    patch_size: 8
data:
  path: shapes/corpus
train:
  steps: 1500
  seq_length: 128
  global_batch_size: 16
  log_every: 100
optimizer:
  lr: 3.0e-3
  vision_lr: 1.0e-3
schedule:
  warmup_steps: 50
eval:
  every: 500
