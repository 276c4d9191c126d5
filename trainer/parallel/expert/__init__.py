"""Expert parallelism: the dispatchers that send tokens to experts on other ranks.

`alltoall.py` is the default, and the one to read first. They all implement
`meshmoe.models.moe.dispatcher.Dispatcher`, and `apply.py` chooses among them. `replicas.py` and
`expert_tensor.py` wrap any of them, and `overlap.py` hides their communication.
"""
