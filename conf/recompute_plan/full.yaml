# Full activation checkpointing: save only the input of each layer.
apply_modules: ["layers.{*}"]
