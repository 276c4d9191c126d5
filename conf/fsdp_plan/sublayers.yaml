# A unit for each attention and feed-forward layer, and the embedding and head apart: less gathered at once.
apply_modules: [embed, "layers.{*}.attention", "layers.{*}.???", head] # ??? is moe or ffn
