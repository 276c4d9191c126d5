# @package model.moe.router
# `sigmoid_bias`, from the best 4 of 8 groups, with weights scaled by 2.5.
score: sigmoid
renormalize: auto
scale: 2.5
num_groups: 8
top_groups: 4
group_score: top2
bias_update_rate: 0.001
force_balance: false
