# Nodes of 8 H100 GPUs with 80 GB, joined by NVLink, and 400 Gb/s of InfiniBand for each.
# Source: NVIDIA's H100 data sheet (SXM, without sparsity), and its DGX H100 for the network.
gpu: H100
devices_per_node: 8
memory_bytes: 84943715696 # 79.11 GiB, which is what CUDA shows
flops: 989e12
fp8_flops: 1979e12
fp32_flops: 67e12
memory_bandwidth: 3.35e12
node_bandwidth: 450e9 # one way: half of the sheet's figure
network_bandwidth: 50e9
