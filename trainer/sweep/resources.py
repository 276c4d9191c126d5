"""Works out the nodes, tasks, GPUs and cores that a job requests from SLURM."""

import functools
import hashlib
import math
import os
import re
import shutil
from dataclasses import replace
from typing import Any, NamedTuple

from meshmoe.launch.slurm import queue
from meshmoe.trainer.config.layout import require_divides
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.slurm import PREFIX, SlurmConfig
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run.preflight import Allocation
from meshmoe.trainer.run.world_size import min_world_size

_CORES_PER_GPU = 4  # for the training loop, the data loader, a background save and NCCL's proxy


class Request(NamedTuple):
    """What one job will run, and on which resources."""

    config: RunConfig  # with the world size filled in, and the device if the job gets GPUs
    allocation: Allocation
    parameters: dict[str, Any]  # for submitit's `SlurmExecutor`

    @property
    def digest(self) -> str:
        """A hash that tells whether a job in the queue was submitted with the same settings."""
        per_job = {k: v for k, v in self.parameters.items() if k != "array_parallelism"}
        return hashlib.sha256(repr((self.config, per_job)).encode()).hexdigest()[:16]


def build_request(config: RunConfig, slurm: SlurmConfig, default_name: str) -> Request:
    """Return the request for a job with one task for each rank."""
    world_size = _world_size(config, slurm)
    ranks_per_node = world_size // slurm.nodes
    has_gpus, gpus_per_node = _gpus(config, slurm, ranks_per_node)
    on_gpus = has_gpus and config.device != "cpu"

    config = replace(config, parallel=replace(config.parallel, world_size=world_size))
    if on_gpus:  # a job that was given GPUs and finds none must fail, and not fall back to the CPU
        config = replace(config, device="cuda")
    cores = slurm.cpus_per_task
    if cores == "auto":
        cores = _CORES_PER_GPU if on_gpus else 1
    gpus = None
    if gpus_per_node:
        gpus = f"{slurm.gpu_type}:{gpus_per_node}" if slurm.gpu_type else str(gpus_per_node)
    flags = {flag.replace("-", "_"): value for flag, value in slurm.flags.items()}

    parameters = {
        "job_name": slurm.name or default_name,
        "nodes": slurm.nodes,
        "ntasks_per_node": ranks_per_node,
        "cpus_per_task": cores,
        "gpus_per_node": gpus,
        "mem": None if slurm.mem_gb is None else f"{math.ceil(slurm.mem_gb * 1024)}M",
        "time": slurm.timeout_min,
        "signal_delay_s": slurm.signal_delay_s,
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "wckey": None,  # submitit would set one
        "array_parallelism": slurm.array_parallelism,
        "setup": slurm.setup,
        "srun_args": slurm.srun_args,
        "additional_parameters": {"requeue": True} | flags,
    }
    allocation = Allocation(slurm.nodes, ranks_per_node, "cuda" if on_gpus else "cpu")
    return Request(config, allocation, parameters)


def _world_size(config: RunConfig, slurm: SlurmConfig) -> int:
    """Return the size that the config fixes, or a rank for each GPU, or the smallest that works."""
    parallel, needed = config.parallel, min_world_size(config)
    if parallel.world_size != "auto" or parallel.data_parallel_size != "auto":
        require_divides(f"{PREFIX}nodes", slurm.nodes, f"the world size, {needed}", needed)
        return needed
    gpus = _gpus_per_node_in_flags(slurm) if slurm.gpus_per_node == "auto" else slurm.gpus_per_node
    if gpus:
        return slurm.nodes * gpus
    # A vision encoder's own ranks stay as many, and the decoder's grow.
    own = config.vision_plan.own_ranks
    sizes = (own + (needed - own) * copies for copies in range(1, slurm.nodes + 1))
    return next((n for n in sizes if n % slurm.nodes == 0), math.lcm(needed, slurm.nodes))


def _gpus_per_node_in_flags(slurm: SlurmConfig) -> int:
    """Return the GPUs per node that a flag such as `--gres=gpu:h100:8` requests, or 0."""
    flags = slurm.flags
    gres = f"{flags.get('gres', '')},gpu:{flags.get('gpus-per-node', '')}"
    if per_node := re.search(r"gpu:(?:[^:,]+:)?(\d+)(?:,|$)", gres):
        return int(per_node[1])
    if total := re.search(r"\d+$", str(flags.get("gpus", ""))):
        return int(total[0]) // slurm.nodes
    return 0


def _gpus(config: RunConfig, slurm: SlurmConfig, ranks_per_node: int) -> tuple[bool, int]:
    """Return whether the job gets GPUs, and the count for `--gpus-per-node` (0 to leave it out)."""
    requested, flags = slurm.gpus_per_node, slurm.flags
    if any(flag.startswith("gpus") for flag in flags) or "gpu" in str(flags.get("gres")):
        if requested != "auto" or slurm.gpu_type:
            raise UserError(f"{PREFIX}additional_parameters asks for GPUs a second time. Drop one.")
        return True, 0

    needs_gpus = config.device == "cuda" or bool(slurm.gpu_type)
    if requested != "auto":
        if needs_gpus and requested == 0:
            raise UserError(f"{PREFIX}gpus_per_node=0, but the job is set to use GPUs.")
        if 0 < requested < ranks_per_node and config.device != "cpu":
            raise UserError(
                f"{ranks_per_node} ranks per node need a GPU each, and {PREFIX}gpus_per_node is "
                f"{requested}. Raise that, or {PREFIX}nodes."
            )
        return requested > 0, requested

    # sbatch prefers its environment variable to a line in the script.
    partition = os.environ.get("SBATCH_PARTITION") or slurm.partition
    if needs_gpus or (config.device == "auto" and _partition_has_gpus(partition, slurm.dry_run)):
        return True, ranks_per_node
    return False, 0


@functools.cache
def _partition_has_gpus(partition: str | None, dry_run: bool) -> bool:
    if dry_run and shutil.which("sinfo") is None:  # a dry run works without a cluster
        return False
    return queue.has_gpus(partition)
