# MegaBlocks' dropless layer and its own expert parallelism.
dispatcher: megablocks
backend: megablocks
