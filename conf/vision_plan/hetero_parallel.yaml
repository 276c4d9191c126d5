# The default: the vision encoder runs on the decoder's ranks, in a layout of its own.
kind: hetero_parallel
