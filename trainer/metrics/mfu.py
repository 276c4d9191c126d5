"""Peak FLOP/s of known GPUs: the denominator of model FLOPs utilisation (MFU)."""

from meshmoe.models.config import ModelConfig
from meshmoe.models.flops import flops_per_token
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.run import RunConfig

# TFLOP/s without sparsity, from NVIDIA's data sheets: in 16 bits, and in fp32 (not TF32). The first
# entry whose words are all in the device's name counts.
_PEAKS = {
    "H100 PCIe": (756, 51),
    "H100 NVL": (835, 60),
    "H200 NVL": (835, 60),
    "H100": (989, 67),
    "H200": (989, 67),
    "GH200": (989, 67),
    "A100": (312, 19.5),
    "L40S": (362, 91.6),
}


def peak_of(device_name: str, precision: str) -> float | None:
    """Return one device's peak FLOP/s, or None if it is not known."""
    words = set(device_name.replace("-", " ").split())
    if "MIG" in words:  # a slice of a GPU
        return None
    for name, (half, single) in _PEAKS.items():
        if set(name.split()) <= words:
            return (single if precision == "fp32" else half) * 1e12
    return None


def run_flops_per_token(config: RunConfig, teacher: ModelConfig | None) -> int:
    """Count the FLOPs that a token needs. LoRA has no wgrad, and a frozen model only a forward."""
    length = config.train.seq_length
    flops = flops_per_token(config.model, length, wgrads=not config.lora)
    frozen = config.model if config.objective.kind == "dpo" else teacher
    return flops if frozen is None else flops + flops_per_token(frozen, length) // 3


def peak_flops(job: Job) -> float | None:
    """Return the peak FLOP/s of all ranks together, or None if it is not known."""
    peak = job.config.train.peak_flops
    if peak is None and job.device_type != "cpu":
        import torch

        peak = peak_of(torch.get_device_module(job.device_type).get_device_name(), job.precision)
    return None if peak is None else peak * job.world_size
