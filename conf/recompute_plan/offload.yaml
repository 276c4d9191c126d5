# Move attention's saved activations to host memory, and fetch them ahead.
kind: offload
apply_modules: ["layers.{*}.attention"]
