# The dataclasses in trainer/config give every key its default. Presets are overlays on those.
defaults:
  - schema
  - _self_
  - model: tiny
  - router: null # the keys default to softmax; a model preset may set them
  - parallel: fsdp
  - fsdp_plan: layers
  - ep_plan: alltoall
  - recompute_plan: none
  - vision_plan: hetero_parallel
  - data: stdlib
  - lora: none
  - objective: lm
  - optimizer: adamw
  - schedule: cosine
  - logger: console
  - cluster: local
  - experiment: null

hydra:
  sweep:
    dir: "" # run_dir, or else a new folder under runs/
