# Token ids in a 1-D `.npy` file, memory-mapped.
kind: tokens
tokenizer: null
