# @package _global_
# DPO with LoRA on Qwen3-30B-A3B, on one H100. Give it `data.path`: prepared preference pairs.
defaults:
  - qwen3_30b_lora
  - override /objective: dpo
