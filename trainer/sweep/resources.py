"""What a job asks SLURM for, from its layout and the launcher's settings."""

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
from meshmoe.trainer.run.preflight import Allocation, least_world_size

_CORES_WITH_A_GPU = 4  # the step, the loader, a background save and NCCL's proxy


class Request(NamedTuple):
    config: RunConfig  # with the world size, and the device if GPUs are asked for
    allocation: Allocation
    parameters: dict[str, Any]  # for submitit

    @property
    def digest(self) -> str:
        own = {key: value for key, value in self.parameters.items() if key != "array_parallelism"}
        return hashlib.sha256(repr((self.config, own)).encode()).hexdigest()[:16]


@functools.cache
def _partition_has_gpus(partition: str | None, dry_run: bool) -> bool:
    return not (dry_run and shutil.which("sinfo") is None) and queue.has_gpus(partition)


def _world_size(config: RunConfig, slurm: SlurmConfig) -> int:
    parallel, needed = config.parallel, least_world_size(config)
    if parallel.world_size != "auto" or parallel.data_parallel_size != "auto":
        require_divides(f"{PREFIX}nodes", slurm.nodes, f"the world size, {needed}", needed)
        return needed
    gpus = _gpus_by_flag(slurm) if slurm.gpus_per_node == "auto" else slurm.gpus_per_node
    return slurm.nodes * gpus or math.lcm(needed, slurm.nodes)


def _gpus_by_flag(slurm: SlurmConfig) -> int:
    """A node's, where a cluster wants them asked for as `--gres=gpu:h100:8`, or the like."""
    flags = slurm.flags
    asked = f"{flags.get('gres', '')},gpu:{flags.get('gpus-per-node', '')}"
    if found := re.search(r"gpu:(?:[^:,]+:)?(\d+)(?:,|$)", asked):
        return int(found[1])
    found = re.search(r"\d+$", str(flags.get("gpus", "")))
    return int(found[0]) // slurm.nodes if found else 0


def _gpus(config: RunConfig, slurm: SlurmConfig, ranks: int) -> tuple[bool, int]:
    """Whether the job has GPUs, and how many a node to ask for."""
    wish, flags = slurm.gpus_per_node, slurm.flags
    by_flag = any(flag.startswith("gpus") for flag in flags) or "gpu" in str(flags.get("gres"))
    if by_flag and (wish != "auto" or slurm.gpu_type):
        raise UserError(f"{PREFIX}additional_parameters asks for GPUs a second time. Drop one.")
    if wish != "auto":
        if (config.device == "cuda" or slurm.gpu_type) and not wish:
            raise UserError(f"{PREFIX}gpus_per_node=0, but the job is set to use GPUs.")
        if 0 < wish < ranks and config.device != "cpu":
            raise UserError(
                f"{ranks} ranks a node need a GPU each, and {PREFIX}gpus_per_node is {wish}. "
                f"Raise that, or {PREFIX}nodes."
            )
        return bool(wish), wish
    wanted = by_flag or bool(slurm.gpu_type) or config.device == "cuda"
    if not wanted and config.device == "auto":
        partition = os.environ.get("SBATCH_PARTITION") or slurm.partition  # as sbatch ranks them
        wanted = _partition_has_gpus(partition, slurm.dry_run)
    return wanted, ranks if wanted and not by_flag else 0


def request(config: RunConfig, slurm: SlurmConfig, default_name: str) -> Request:
    world = _world_size(config, slurm)
    ranks = world // slurm.nodes
    has_gpus, gpus = _gpus(config, slurm, ranks)
    on_gpus = has_gpus and config.device != "cpu"
    # A job that was given GPUs and finds none must fail, not crawl along on the CPU.
    parallel = replace(config.parallel, world_size=world)
    config = replace(config, parallel=parallel, device="cuda" if on_gpus else config.device)
    cores = slurm.cpus_per_task
    parameters = {
        "job_name": slurm.name or default_name,
        "nodes": slurm.nodes,
        "ntasks_per_node": ranks,
        "cpus_per_task": (_CORES_WITH_A_GPU if on_gpus else 1) if cores == "auto" else cores,
        "gpus_per_node": f"{slurm.gpu_type or ''}:{gpus}".lstrip(":") if gpus else None,
        "mem": None if slurm.mem_gb is None else f"{math.ceil(slurm.mem_gb * 1024)}M",
        "time": slurm.timeout_min,
        "signal_delay_s": slurm.signal_delay_s,
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "wckey": None,
        "array_parallelism": slurm.array_parallelism,
        "setup": slurm.setup,
        "srun_args": slurm.srun_args,
        "additional_parameters": {"requeue": True}
        | {flag.replace("-", "_"): value for flag, value in slurm.flags.items()},
    }
    return Request(config, Allocation(slurm.nodes, ranks, "cuda" if on_gpus else "cpu"), parameters)
