# The planner chooses the layout, the micro-batch, the dispatcher and recompute. What you set is pinned.
search: [pipeline, tensor, ulysses, ring, schedule, micro_batch, expert, expert_tensor, dispatcher, overlap,
  redundant_experts, sharding, recompute, vision_kind, vision_tensor, vision_ulysses, vision]
