# Machines with one GeForce RTX 4090, of 24 GB. Further GPUs are joined by PCIe 4.
# Source: NVIDIA's Ada architecture whitepaper (bf16 with fp32 accumulation, without sparsity).
gpu: RTX4090
devices_per_node: 1
memory_bytes: 25232932864 # 23.5 GiB, which is about what CUDA shows
flops: 165e12
fp8_flops: 330e12
fp32_flops: 82.6e12
memory_bandwidth: 1.008e12
node_bandwidth: 32e9
network_bandwidth: 1.25e9 # assumed: 10 Gb/s Ethernet
