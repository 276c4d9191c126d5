# Separate units for each attention, each FFN, the embedding and the head, so less is unsharded at once.
apply_modules: [embed, "layers.{*}.attention", "layers.{*}.???", head] # ??? is moe or ffn
