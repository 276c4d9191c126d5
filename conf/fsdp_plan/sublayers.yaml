# A unit for each attention and each MoE, and the embedding and head apart: less gathered at once.
apply_modules: [embed, "layers.{*}.attention", "layers.{*}.moe", head]
