_target_: parallel_model.ParallelModel
gain: 0.5 # not a key of meshmoe's, so it goes to the constructor
hidden_size: 128
num_layers: 2
moe:
  num_experts: 8
