# The benchmark's shape: Qwen3-MoE's architecture at 62M parameters.
hidden_size: 512
num_layers: 4
num_attention_heads: 8
num_query_groups: 4
head_dim: 64
vocab_size: 8192
moe:
  num_experts: 32
  top_k: 4
  ffn_hidden_size: 256
