# The default. No adapters: every weight is trained.
apply_modules: []
