# Offload attention's saved activations to host memory, and prefetch them in the backward pass.
kind: offload
apply_modules: ["layers.{*}.attention"]
