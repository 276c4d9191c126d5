"""What a rank holds besides its activations, and what to say when memory runs out."""

import contextlib
import math
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from meshmoe.models.build import skeleton
from meshmoe.models.config import divisors
from meshmoe.models.decoder import Decoder
from meshmoe.models.layers.parameters import parameter_specs
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.optim.optimizer import state_names
from meshmoe.trainer.parallel.fsdp.resident import working_dtype
from meshmoe.trainer.parallel.fsdp.units import DTYPES, is_resident
from meshmoe.trainer.parallel.placement import place_all
from meshmoe.trainer.parallel.plans import Selection, select_modules

_GATHERED = "gathered weights and their gradients"
# Of a rank's memory: the most that keeping weights gathered may add, and may bring the total to.
_MOST_ADDED, _MOST_HELD = 0.15, 0.5
_PHASES = {
    "build": "while building the model",
    "evaluate": "in evaluation",
    "continue_tokens": "while sampling",
    "update": "in the optimizer step",
    "_engine_run_backward": "in the backward pass",
    "backward": "in the forward pass",
}


def held_bytes(job: Job) -> dict[str, int]:
    """What stays on the fullest rank's device through a step, by part."""
    selection = select_modules(skeleton(job.config.model), job.config)
    parts = [skeleton(job.config.model, span) for span in job.stages.spans]
    by_rank: list[Counter[str]] = [Counter() for _ in range(job.layout.pipeline)]
    for stage, part in enumerate(parts):
        by_rank[job.stages.home(stage)] += _held_by_a_stage(part, job, selection)
    return dict(max(by_rank, key=lambda held: sum(held.values())))


def _held_by_a_stage(model: Decoder, job: Job, selection: Selection) -> Counter[str]:
    config, specs = job.config, parameter_specs(model)
    held: Counter[str] = Counter()
    for name, placement in place_all(model, job, selection).items():
        own = placement.most_elements
        tied_copy = name == "embed.weight" and not model.span.first
        trained = not is_within(name, selection.frozen)
        states = 0 if tied_copy or not trained else len(state_names(specs[name], config.optimizer))
        resident = is_resident(name, job, selection)
        if resident or not config.fsdp_plan.cpu_offload or job.device_type == "cpu":
            held["weights"] += 4 * own
            held["gradients"] += 4 * own * trained
            held["optimizer state"] += 4 * own * states
        if resident and working_dtype(model, name, job) != torch.float32:
            held["16-bit weights"] += 2 * own
        elif not resident and config.parallel.keep_weights_gathered is True:
            whole = math.prod(placement.module_shape)
            dtypes = DTYPES[job.param_dtype], DTYPES[config.fsdp_plan.reduce_dtype]
            held[_GATHERED] += whole * sum(dtype.itemsize for dtype in dtypes[: 1 + trained])
    return held


def host_memory() -> int:
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # a container's own limit, if it has one
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def free_host_memory() -> int:
    """What can still be had without swapping, or passing a container's or a batch job's limit."""
    free, root = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError):
        own = root / Path("/proc/self/cgroup").read_text().strip().rpartition("::/")[2]
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError, KeyError):  # no limit at this level
                used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                limit = int((group / "memory.max").read_text())
                free = min(free, limit - int(used["anon"]) - int(used["shmem"]))
    return free


def rank_memory(device_type: str, local_ranks: int) -> int:
    """All that there is, not what is free: the same command must make the same choices."""
    if device_type == "cpu":
        return host_memory() // local_ranks
    return torch.get_device_module(device_type).get_device_properties(0).total_memory


def affords_gathering(job: Job, memory: int) -> bool:
    """`job` keeps its weights gathered. Most of the memory must be left for activations."""
    held = held_bytes(job)
    added = held.get(_GATHERED, 0)
    return 0 < added <= _MOST_ADDED * memory and sum(held.values()) <= _MOST_HELD * memory


def require_room(job: Job, local_ranks: int) -> None:
    """Linux ends a process that outgrows the host without a word, so that is foreseen."""
    if job.device_type != "cpu":
        return
    held, memory = held_bytes(job), host_memory()
    if (needed := sum(held.values()) * local_ranks) > memory + psutil.swap_memory().total:
        lines = [
            f"Out of memory: the model needs {_size(needed)} on this machine before any "
            f"activation, and there is {_size(memory)}. Each rank would hold:",
            *_table(held),
            *_advice([*_less_state(job), "a smaller model"]),
        ]
        raise UserError("\n".join(lines))


@contextlib.contextmanager
def explained_out_of_memory(job: Job, device: torch.device) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        refused = "can't allocate memory" in str(error) or "std::bad_alloc" in str(error)
        if not (refused or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
        raise UserError(_explain(error, job, device)) from None


def _explain(error: BaseException, job: Job, device: torch.device) -> str:
    if device.type == "cpu":
        in_use = psutil.Process().memory_info().rss
    else:
        in_use = torch.get_device_module(device).memory_allocated(device)
    functions = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
    phase = next((name for name in _PHASES if name in functions), "")
    held = held_bytes(job)
    rest = in_use - sum(held.values())
    if phase == "build":
        verb, remedies = "needs", [*_less_state(job), "a smaller model"]
    else:
        remedies = ([] if phase == "update" else _fewer_activations(job)) + _less_state(job)
        verb, held["activations and all else"] = "held", max(0, rest)
    cause = ". ".join(str(error).partition("\n")[0].split(". ")[:3])
    where = f"Out of memory on {device} {_PHASES.get(phase, 'between steps')}"
    lines = [f"{where}, with {_size(in_use)} in use. The rank {verb}:", *_table(held)]
    return "\n".join([*lines, *_advice(remedies), *([f"torch said: {cause}"] if cause else [])])


def _fewer_activations(job: Job) -> list[str]:
    plan, micro, lines = job.config.recompute_plan, job.micro_batch_size, []
    share = micro * job.micro_batches
    sizes = (size for size in divisors(micro)[-2::-1] if job.stages.takes(share // size))
    if smaller := next(sizes, None):
        lines.append(f"train.micro_batch_size={smaller} (now {micro}), which learns the same")
    if plan.kind != "full" or not plan.apply_modules:
        lines.append("recompute_plan=full, or for less cost and less gain, selective")
    elif plan.method == "block":
        lines.append(f"a larger recompute_plan.num_layers (now {plan.num_layers})")
    lines.append("sharing each sequence out: parallel.ulysses_parallel_size or ring_attention_size")
    return [*lines, f"a shorter train.seq_length (now {job.config.train.seq_length})"]


def _less_state(job: Job) -> list[str]:
    config, layout, lines = job.config, job.layout, []
    if config.parallel.keep_weights_gathered is True:
        lines.append("parallel.keep_weights_gathered=false")
    if max(layout.size("replicate"), layout.size("expert_replicate")) > 1:
        lines.append("sharding over all ranks: parallel=fsdp, or an ep*_fsdp preset")
    if job.device_type != "cpu" and not config.fsdp_plan.cpu_offload:
        lines.append("fsdp_plan.cpu_offload=true")
    more = "machines" if job.device_type == "cpu" else "GPUs"
    return [*lines, f"more {more} to shard over (ranks now: {layout.world_size})"]


def _size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"


def _table(parts: dict[str, int]) -> list[str]:
    return [f"  {_size(size):>11}  {part}" for part, size in parts.items()]


def _advice(remedies: list[str]) -> list[str]:
    planning = "`meshmoe plan`, with the same arguments, lists the layouts that fit."
    return ["These would help:", *(f"  {remedy}" for remedy in remedies), planning]
