# The shape of Mixtral-8x7B: 46.7B parameters, 12.9B active.
hidden_size: 4096
num_layers: 32
num_attention_heads: 32
num_query_groups: 8
qk_norm: none
vocab_size: 32000
max_position_embeddings: 32768
norm_eps: 1e-5
rope:
  theta: 1e6
base_lr: 2e-4
moe:
  num_experts: 8
  top_k: 2
  ffn_hidden_size: 14336
