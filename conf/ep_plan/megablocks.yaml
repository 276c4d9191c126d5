# MegaBlocks' dropless MoE layer, with its expert parallelism.
dispatcher: megablocks
backend: megablocks
