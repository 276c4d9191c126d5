# The default: 1.3M parameters, small enough for eight ranks on a laptop.
hidden_size: 128
num_layers: 2
num_attention_heads: 4
num_query_groups: 2
moe:
  num_experts: 24
  top_k: 2
