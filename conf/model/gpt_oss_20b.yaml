# The shape of gpt-oss-20b: 20.9B parameters, 4.2B active with the embedding.
hidden_size: 2880
num_layers: 24
num_attention_heads: 64
num_query_groups: 8
head_dim: 64
qk_norm: none
attention_bias: all
attention_sinks: true
sliding_window: 128
sliding_layers: [0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22]
norm_eps: 1e-5
vocab_size: 201088
max_position_embeddings: 131072
base_lr: 3e-4
rope:
  theta: 150000
  scaling:
    kind: yarn
    factor: 32
    original_max_position_embeddings: 4096
    truncate: false
moe:
  num_experts: 32
  top_k: 4
  ffn_hidden_size: 2880
  activation: clamped_swiglu
  expert_bias: true
  router:
    logit_bias: true
