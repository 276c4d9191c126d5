# The shape of DeepSeek-V3, without multi-token prediction: 671B parameters, 37B active.
hidden_size: 7168
num_layers: 61
num_attention_heads: 128
num_query_groups: null
head_dim: 192
qk_norm: none
ffn_hidden_size: 18432
vocab_size: 129280
max_position_embeddings: 4096
init_std: 0.006
base_lr: 2.2e-4
latent:
  kv_rank: 512
  q_rank: 1536
  rope_dim: 64
  value_dim: 128
moe:
  num_experts: 256
  top_k: 8
  ffn_hidden_size: 2048
  num_shared_experts: 1
  first_dense_layers: 3
  balance_loss_weight: 1e-4
  z_loss_weight: 0.0
  router:
    score: sigmoid
    scale: 2.5
    num_groups: 8
    top_groups: 4
    bias_update_rate: 0.001
