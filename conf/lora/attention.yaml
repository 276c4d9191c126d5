# LoRA on the token mixers' projections only.
apply_modules: ["*.attention"]
