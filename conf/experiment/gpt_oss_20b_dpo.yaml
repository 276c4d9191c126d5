# @package _global_
# DPO with LoRA on gpt-oss-20b, on one H100. Give it `data.path`: prepared preference pairs.
defaults:
  - gpt_oss_20b_lora
  - override /objective: dpo
