# @package model.moe.router
# Softmax scores, not renormalised (Switch, OLMoE, Qwen2-MoE).
score: softmax
renormalize: false
scale: 1.0
num_groups: 1
top_groups: 1
group_score: top2
bias_update_rate: 0.0
force_balance: false
