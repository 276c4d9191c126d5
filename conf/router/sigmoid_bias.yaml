# @package model.moe.router
# Sigmoid scores, renormalised, balanced by a bias instead of an auxiliary loss.
score: sigmoid
renormalize: auto
scale: 1.0
num_groups: 1
top_groups: 1
group_score: top2
bias_update_rate: 0.001
force_balance: false
