# The default: keep all activations.
apply_modules: []
