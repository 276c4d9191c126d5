# LoRA on every layer's attention, dense MLPs, shared experts and routed experts.
apply_modules: ["layers.{*}"]
