# Token ids: a folder from `meshmoe prepare`, `.npy`, or Megatron's or nanoGPT's `.bin`.
kind: tokens
tokenizer: null
