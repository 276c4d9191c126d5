# @package model.moe.router
# For benchmarks only: tokens go to the experts round-robin.
score: softmax
renormalize: auto
scale: 1.0
num_groups: 1
top_groups: 1
group_score: top2
bias_update_rate: 0.0
force_balance: true
