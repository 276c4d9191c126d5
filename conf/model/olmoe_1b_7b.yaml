# The shape of OLMoE-1B-7B: 6.9B parameters, 1.3B active.
hidden_size: 2048
num_layers: 16
num_attention_heads: 16
num_query_groups: 16
qk_norm: all_heads
vocab_size: 50304
max_position_embeddings: 4096
norm_eps: 1e-5
base_lr: 4e-4
moe:
  num_experts: 64
  top_k: 8
  ffn_hidden_size: 1024
  router:
    renormalize: false
