# Keep the results of products and collectives; recompute norms, rotations and activations.
kind: selective
apply_modules: ["layers.{*}"]
