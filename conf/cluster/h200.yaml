# Nodes of 8 H200 GPUs with 141 GB, joined by NVLink, and 400 Gb/s of InfiniBand for each.
# Source: NVIDIA's H200 data sheet (SXM, without sparsity), and its DGX H200 for the network.
gpu: H200
devices_per_node: 8
memory_bytes: 150001732812 # 139.7 GiB, which is what CUDA shows
flops: 989e12
fp8_flops: 1979e12
fp32_flops: 67e12
memory_bandwidth: 4.8e12
node_bandwidth: 450e9 # one way: half of the sheet's figure
network_bandwidth: 50e9
