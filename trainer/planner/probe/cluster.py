"""Describes the machine to plan for, from the `cluster` keys, a launcher and local measurements."""

import contextlib
import hashlib
import logging
import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from meshmoe.launch.cpu import usable_cores
from meshmoe.launch.launcher import rank_from_environment
from meshmoe.models.config.fields import DeviceType, Precision
from meshmoe.trainer.cache import cache_folder
from meshmoe.trainer.checks.requirements import hardware
from meshmoe.trainer.config.layout import fewest_ranks, require_multiple
from meshmoe.trainer.config.parallel import ClusterConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.engine.ranks import run_on_n_ranks
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import replace_file
from meshmoe.trainer.metrics.mfu import peak_of
from meshmoe.trainer.planner.cost.machine import (
    DEFAULT_SPEEDS,
    Calibration,
    Link,
    Machine,
    Peaks,
    Speeds,
)
from meshmoe.trainer.planner.search.space import asks_for_a_pipeline

logger = logging.getLogger(__name__)

_RESERVED = 0.05  # of the memory: for fragmentation, and for the estimate's error
# These lie outside the allocator. The context includes the kernels' code.
_CUDA_CONTEXT, _NCCL_BUFFERS = 1 << 30, 2 << 30
_GPUS_A_NODE = 8


class Devices(NamedTuple):
    """What is known of the devices before anything is measured."""

    name: str
    device_type: DeviceType
    precision: Precision
    per_node: int | None  # None: any number of ranks can share a node
    memory: int | None


def _devices(config: RunConfig, calibration: Calibration | None) -> Devices:
    cluster, wish = config.cluster, config.precision
    if calibration is not None:
        if wish != "auto" and (wish == "fp32") != (calibration.precision == "fp32"):
            raise UserError(
                f"cluster.calibration: {cluster.calibration} was measured in "
                f"{calibration.precision}. For precision={wish}, calibrate with that."
            )
        one = calibration
        precision = one.precision if wish == "auto" else wish
        return Devices(one.name, one.device_type, precision, one.per_node, one.memory)
    if cluster.gpu is not None:
        return Devices(cluster.gpu, "cuda", "bf16" if wish == "auto" else wish, _GPUS_A_NODE, None)
    from meshmoe.trainer.checks.devices import device_name

    device_type, gpus, precision = hardware(config)
    return Devices(device_name(device_type), device_type, precision, gpus, None)


def _fewest_ranks(config: RunConfig) -> int:
    parallel, sizes = config.parallel, config.parallel.sizes
    if "pipeline" in parallel.search and sizes.pipeline == 1 and asks_for_a_pipeline(parallel):
        sizes = sizes._replace(pipeline=2)
    return config.vision_plan.fewest_ranks(fewest_ranks(sizes))


def _fewest_nodes(config: RunConfig, ranks: int, per_node: int) -> int:
    if config.vision_plan.own_ranks:  # the encoder may take the ranks that are left over
        return math.ceil(ranks / per_node)
    return math.lcm(ranks, per_node) // per_node


def _nodes_and_ranks(
    config: RunConfig, available: int | None, started: tuple[int, int] | None
) -> tuple[int, int]:
    """Return the number of nodes, and the ranks on each. `available` is what a node has."""
    cluster, wish = config.cluster, config.parallel.world_size
    nodes = None if cluster.nodes == "auto" else cluster.nodes
    per_node = available if cluster.devices_per_node == "auto" else cluster.devices_per_node
    if started is not None:
        if nodes not in (None, started[0]):
            raise UserError(
                f"cluster.nodes={nodes}, but the job has {started[0]}. Set cluster.nodes=auto, or "
                f"start it on {nodes}."
            )
        return started
    if wish == "auto" and config.parallel.data_parallel_size == "auto":
        needed = _fewest_ranks(config)
        per_node = per_node or math.lcm(needed, nodes or 1) // (nodes or 1)
        return nodes or _fewest_nodes(config, needed, per_node), per_node
    if wish == "auto":  # the other axes take what the data ranks leave
        wish = _fewest_ranks(config)
        if per_node:
            return nodes or _fewest_nodes(config, wish, per_node), per_node
    key = "parallel.world_size"
    per_node = min(wish, per_node or max(1, wish // (nodes or 1)))
    require_multiple(key, wish, per_node, f"nodes of {per_node} ranks")
    if nodes not in (None, wish // per_node):
        raise UserError(
            f"{key}={wish} contradicts cluster.nodes={nodes}, of {per_node} ranks each. "
            f"Use {key}={nodes * per_node}, or cluster.nodes={wish // per_node}."
        )
    return wish // per_node, per_node


def _given_peaks(cluster: ClusterConfig, precision: Precision) -> Peaks:
    flops = cluster.fp32_flops if precision == "fp32" else cluster.flops
    return Peaks(flops, cluster.memory_bandwidth, cluster.node_bandwidth, cluster.network_bandwidth)


def _cache_file(devices: Devices, ranks: int) -> Path:
    import torch

    threads = ""
    if devices.device_type == "cpu":
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // ranks))
    key = repr((devices[:3], ranks, threads, torch.__version__))
    return cache_folder() / f"calibration-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _calibrated(devices: Devices, ranks: int) -> Calibration:
    from meshmoe.trainer.planner.probe.calibrate import calibrate

    target = partial(calibrate, devices.device_type, devices.precision)
    return run_on_n_ranks(target, ranks, devices.device_type, isolated=True)


def _measured_once(
    devices: Devices, per_node: int, *, measures: bool
) -> tuple[Speeds, Path] | None:
    """Return this machine's cached speeds and their file. If `measures`, measure missing ones."""
    # More CPU ranks than cores would only take turns, so no more than that are started.
    ranks = min(per_node, devices.per_node or max(2, usable_cores()))
    path = _cache_file(devices, ranks)
    try:
        speeds = Calibration.read(path).speeds
    except UserError:
        if not measures:
            return None
        logger.info("Measuring this machine with %d of its ranks, once.", ranks)
        calibration = _calibrated(devices, ranks)
        speeds = calibration.speeds
        with contextlib.suppress(OSError):  # then it is measured again next time
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, calibration.to_json())
    return (speeds if devices.per_node else _slowed_down(speeds, per_node / ranks)), path


def _slowed_down(speeds: Speeds, by: float) -> Speeds:
    links = {
        kind: Link(one.latency * by, one.bandwidth / by) for kind, one in speeds.within.items()
    }
    rates = speeds.matmul / by, speeds.attention / by, speeds.memory / by
    return Speeds(*rates, speeds.operation * by, links, links)


def calibrate_this_machine(config: RunConfig) -> Calibration:
    """Measure with a launcher's ranks, or else with one node's ranks here. No cache is used."""
    devices = _devices(replace(config, cluster=replace(config.cluster, gpu=None)), None)
    wish = config.cluster.devices_per_node if config.cluster.gpu is None else "auto"
    if wish == "auto" and config.parallel.world_size != "auto":
        wish = config.parallel.world_size
    ranks = (devices.per_node or 2) if wish == "auto" else min(wish, devices.per_node or wish)
    return _calibrated(devices, ranks)


def machine_for(
    config: RunConfig, started: tuple[int, int] | None = None, *, measures: bool = True
) -> Machine:
    """Return the machine to plan for. Unless `measures`, never spend time on measuring this one.

    `started` is a job's nodes and the ranks on each. By default they are the launcher's.
    """
    cluster, rank = config.cluster, rank_from_environment()
    if started is None and rank is not None:
        started, measures = (max(1, rank.world_size // rank.local_size), rank.local_size), False
    calibration = Calibration.read(Path(cluster.calibration)) if cluster.calibration else None
    devices = _devices(config, calibration)
    nodes, per_node = _nodes_and_ranks(config, devices.per_node, started)
    memory, given = devices.memory, _given_peaks(cluster, devices.precision)
    sheet = given.flops or peak_of(devices.name, devices.precision)
    speeds = given._replace(flops=sheet).with_fallback(DEFAULT_SPEEDS[devices.device_type])
    if calibration is not None:
        speeds, source = (
            calibration.speeds.with_fallback(speeds),
            f"measured, in {cluster.calibration}",
        )
    elif cluster.gpu is not None:
        _require_figures(cluster, devices.precision)
        source = "data-sheet peaks, at assumed efficiencies"
    else:
        from meshmoe.trainer.engine.memory import rank_memory

        memory = rank_memory(devices.device_type, per_node)
        source = "usual figures for such devices"
        if found := _measured_once(devices, per_node, measures=measures):
            measured, path = found
            speeds = given.with_fallback(measured.with_fallback(speeds))
            source = f"measured here, in {path}"
    memory = memory if cluster.memory_bytes == "auto" else cluster.memory_bytes
    assert memory is not None
    reserved = _reserved_bytes(cluster, devices.device_type, memory, nodes * per_node)
    peak = config.train.peak_flops or sheet
    machine = Machine(*devices[:3], nodes, per_node, memory, reserved, speeds, source, peak)
    if config.cluster.fp8_flops and config.cluster.flops and machine.precision == "bf16":
        return replace(machine, fp8_gain=config.cluster.fp8_flops / config.cluster.flops)
    return machine


def _reserved_bytes(
    cluster: ClusterConfig, device_type: DeviceType, memory: int, ranks: int
) -> int:
    if cluster.reserved_bytes == "auto":
        outside = _CUDA_CONTEXT + (_NCCL_BUFFERS if ranks > 1 else 0)
        outside = 0 if device_type == "cpu" else min(outside, memory // 10)
        return round(memory * _RESERVED) + outside
    if cluster.reserved_bytes >= memory:
        raise UserError(
            f"cluster.reserved_bytes={cluster.reserved_bytes} leaves nothing of a device's "
            f"{memory}. Lower it."
        )
    return cluster.reserved_bytes


def _require_figures(cluster: ClusterConfig, precision: Precision) -> None:
    flops = "fp32_flops" if precision == "fp32" else "flops"
    keys = "memory_bytes", flops, "memory_bandwidth", "node_bandwidth", "network_bandwidth"
    if missing := [f"cluster.{key}" for key in keys if getattr(cluster, key) in (None, "auto")]:
        raise UserError(
            f"cluster.gpu={cluster.gpu} needs {', '.join(missing)}. Set them, or start from a "
            "preset such as cluster=h100."
        )
