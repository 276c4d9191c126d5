# The shape of Qwen3-30B-A3B: 30.5B parameters, 3.3B active.
hidden_size: 2048
num_layers: 48
num_attention_heads: 32
num_query_groups: 4
head_dim: 128
vocab_size: 151936
max_position_embeddings: 40960
rope:
  theta: 1e6
base_lr: 3e-4
moe:
  num_experts: 128
  top_k: 8
  ffn_hidden_size: 768
  balance_loss_weight: 0.001
