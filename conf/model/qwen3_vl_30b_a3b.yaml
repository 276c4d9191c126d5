# The shape of Qwen3-VL-30B-A3B: 31.1B parameters, of which 0.5B are the vision encoder.
defaults:
  - qwen3_30b_a3b
max_position_embeddings: 262144
rope:
  theta: 5e6
vision:
  num_layers: 27
  hidden_size: 1152
  num_attention_heads: 16
  ffn_hidden_size: 4304
  num_position_embeddings: 2304
  deepstack_layers: [8, 16, 24]
  mrope_section: [24, 20, 20]
