# The shape of Qwen3.5-35B-A3B, without MTP: 35.1B parameters, of which 0.4B are the vision encoder.
hidden_size: 2048
num_layers: 40
token_mixers: [delta_net, delta_net, delta_net, attention]
num_attention_heads: 16
num_query_groups: 2
head_dim: 256
attention_gate: true
norm: zero_centered_rms
vocab_size: 248320
max_position_embeddings: 262144
base_lr: 3e-4
rope:
  theta: 1e7
  fraction: 0.25
delta_net:
  num_key_heads: 16
  num_value_heads: 32
  key_dim: 128
  value_dim: 128
moe:
  num_experts: 256
  top_k: 8
  ffn_hidden_size: 512
  num_shared_experts: 1
  shared_expert_gate: true
  balance_loss_weight: 0.001
vision:
  num_layers: 27
  hidden_size: 1152
  num_attention_heads: 16
  ffn_hidden_size: 4304
  num_position_embeddings: 2304
  mrope_section: [11, 11, 10]
