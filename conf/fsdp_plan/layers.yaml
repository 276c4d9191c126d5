# The default: one unit a layer.
apply_modules: ["layers.{*}"]
