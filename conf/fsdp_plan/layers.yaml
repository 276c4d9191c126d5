# The default: one FSDP unit for each layer.
apply_modules: ["layers.{*}"]
