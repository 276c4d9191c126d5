# The shape of GLM-4.5-Air, without MTP: 106.9B parameters, 13.4B active with the embedding.
hidden_size: 4096
num_layers: 46
num_attention_heads: 96
num_query_groups: 8
head_dim: 128
qk_norm: none
attention_bias: qkv
ffn_hidden_size: 10944
norm_eps: 1e-5
vocab_size: 151552
max_position_embeddings: 131072
base_lr: 2.5e-4
rope:
  theta: 1e6
  fraction: 0.5
moe:
  num_experts: 128
  top_k: 8
  ffn_hidden_size: 1408
  num_shared_experts: 1
  first_dense_layers: 1
  balance_loss_weight: 1e-4
  z_loss_weight: 0.0
  router:
    score: sigmoid
    bias_update_rate: 0.001
