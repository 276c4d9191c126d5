# Nodes of 8 A100 GPUs with 80 GB, joined by NVLink, and 200 Gb/s of InfiniBand for each.
# Source: NVIDIA's A100 data sheet (SXM, without sparsity), and its DGX A100 for the network.
gpu: A100
devices_per_node: 8
memory_bytes: 84986665369 # 79.15 GiB, which is what CUDA shows
flops: 312e12
fp32_flops: 19.5e12
memory_bandwidth: 2.039e12
node_bandwidth: 300e9 # one way: half of the sheet's figure
network_bandwidth: 25e9
