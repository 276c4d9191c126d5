"""Explains a lack of memory: when it happened, what the rank held, and which settings help."""

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import replace

import psutil
import torch

from meshmoe.models.config import divisors
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.display import table
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.evaluate import evaluate
from meshmoe.trainer.engine.generate import generate_sharded
from meshmoe.trainer.engine.memory import encoder_state_bytes, host_memory, model_state_bytes
from meshmoe.trainer.engine.step import Stepper
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.parallel.blueprint import Blueprint
from meshmoe.trainer.parallel.vision import encoder

# The first of these functions that is in the traceback names the phase. The step's `backward`
# runs both passes, so it means the forward pass if autograd's engine is not below it.
_PHASES = {
    build.__name__: "while building the model",
    evaluate.__name__: "in evaluation",
    generate_sharded.__name__: "while sampling",
    Stepper.update.__name__: "in the optimizer step",
    "_engine_run_backward": "in the backward pass",
    Stepper.backward.__name__: "in the forward pass",
}
_LARGE_ENCODER = 0.25  # of a rank's model state


def require_host_memory(job: Job, local_ranks: int) -> None:
    """Refuse a job whose model state cannot fit on the host, as Linux would kill it in silence."""
    if job.device_type != "cpu":
        _require_room_to_offload(job, local_ranks)
        return
    state, memory = model_state_bytes(job), host_memory()
    needed = sum(state.values()) * local_ranks
    if needed > memory + psutil.swap_memory().total:
        lines = [
            f"Out of memory: the model needs {_size(needed)} on this machine before any "
            f"activation, and there is {_size(memory)}. Each rank would hold:",
            *_usage_table(state),
            *_advice([*_ways_to_shrink_state(job), "a smaller model"]),
        ]
        raise UserError("\n".join(lines))


def _require_room_to_offload(job: Job, local_ranks: int) -> None:
    if not (fraction := job.config.optimizer.cpu_offload):
        return
    config = replace(job.config, optimizer=replace(job.config.optimizer, cpu_offload=0))
    state = model_state_bytes(replace(job, config=config)).get("optimizer state", 0)
    if (needed := fraction * state * local_ranks) > (memory := host_memory()):
        raise UserError(
            f"optimizer.cpu_offload={fraction:g} needs {_size(needed)} of pinned memory on this "
            f"machine, and there is {_size(memory)}. Lower it, or optimizer.state_dtype."
        )


@contextlib.contextmanager
def explaining_out_of_memory(job: Job, device: torch.device) -> Iterator[None]:
    """Turn a failed allocation in this block into a `UserError` with advice."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        on_cpu = "can't allocate memory" in str(error) or "std::bad_alloc" in str(error)
        if not (on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
        raise UserError(_explain(error, job, device)) from None


def _explain(error: BaseException, job: Job, device: torch.device) -> str:
    if device.type == "cpu":
        in_use = psutil.Process().memory_info().rss
    else:
        in_use = torch.get_device_module(device).memory_allocated(device)
    frames = traceback.extract_tb(error.__traceback__)
    functions = {frame.name for frame in frames}
    in_encoder = any(frame.filename == encoder.__file__ for frame in frames)
    phase = next((name for name in _PHASES if name in functions), "")
    usage, remedies = model_state_bytes(job), _ways_to_shrink_state(job)
    if phase == build.__name__:
        verb = "needs"
        remedies.append("a smaller model")
    else:
        verb = "held"
        usage["activations and all else"] = max(0, in_use - sum(usage.values()))
        if in_encoder:
            remedies = _ways_to_shrink_encoder(job) + remedies
        elif phase != Stepper.update.__name__:
            shares_ranks = not job.config.vision_plan.own_ranks
            saved = _ways_to_save_fewer_patches(job) if shares_ranks else []
            remedies = saved + _ways_to_shrink_activations(job) + remedies
    when = _PHASES.get(phase, "between steps") + (", in the vision encoder" if in_encoder else "")
    lines = [
        f"Out of memory on {device} {when}, with {_size(in_use)} in use. The rank {verb}:",
        *_usage_table(usage),
        *_advice(remedies),
    ]
    sentences = str(error).partition("\n")[0].split(". ")
    if cause := ". ".join(sentences[:3]):
        lines.append(f"torch said: {cause}")
    return "\n".join(lines)


def _ways_to_shrink_activations(job: Job) -> list[str]:
    plan, lines = job.config.recompute_plan, []
    if smaller := _smaller_micro_batch_size(job):
        now = job.micro_batch_size
        lines.append(f"train.micro_batch_size={smaller} (now {now}), which learns the same")
    if plan.kind != "full" or not plan.apply_modules:
        lines.append("recompute_plan=full, or for less cost and less gain, selective")
    elif plan.method == "block":
        lines.append(f"a larger recompute_plan.num_layers (now {plan.num_layers})")
    if job.stages.overlaps:
        lines.append("ep_plan.overlap_microbatches=false, which holds fewer activations at once")
    lines.append("context parallelism: parallel.ulysses_parallel_size or ring_attention_size")
    lines.append(f"a shorter train.seq_length (now {job.config.train.seq_length})")
    return lines


def _ways_to_save_fewer_patches(job: Job) -> list[str]:
    saved = job.config.vision_plan.max_saved_patches
    if not (job.trains_on_images and saved and Blueprint.of(job).trains_vision):
        return []
    return [f"a lower vision_plan.max_saved_patches (now {saved}): 0 recomputes the encoder"]


def _ways_to_shrink_encoder(job: Job) -> list[str]:
    plan, lines = job.config.vision_plan, _ways_to_save_fewer_patches(job)
    if plan.micro_batch_size != 1:
        lines.append(f"vision_plan.micro_batch_size=1 (now {plan.micro_batch_size or 'null'})")
    lines.append("splitting images: vision_plan.ulysses_parallel_size or tensor_parallel_size")
    if plan.own_ranks:
        lines.append(f"a larger vision_plan.world_size (now {plan.own_ranks})")
    else:
        lines.append("vision_plan=dist_train, which gives the encoder ranks of its own")
    return [*lines, "smaller images: `meshmoe prepare` with a lower --max-pixels"]


def _ways_to_shrink_encoder_state(job: Job) -> list[str]:
    """Name the encoder's axes if it has much of a rank's state."""
    if not job.config.model.vision:
        return []
    state = encoder_state_bytes(job, Blueprint.of(job)).total()
    if state < _LARGE_ENCODER * sum(model_state_bytes(job).values()):
        return []
    layout, lines = job.vision_layout, []
    if layout.size("replicate") > 1:
        lines.append("vision_plan.fully_shard_parallel_size=auto, to shard the vision encoder")
    if layout.world_size > layout.tensor:
        lines.append(f"a larger vision_plan.tensor_parallel_size (now {layout.tensor})")
    return lines


def _smaller_micro_batch_size(job: Job) -> int | None:
    """Return the largest proper divisor of the micro-batch size that the pipeline accepts."""
    data, batches = job.layout.size("data"), job.config.train.batch_sizes.distinct
    batches = [batch for batch in batches if batch % (data * job.micro_batch_size) == 0]
    for size in reversed(divisors(job.micro_batch_size)[:-1]):
        if all(job.stages.takes(batch // data // size) for batch in batches):
            return size
    return None


def _ways_to_shrink_state(job: Job) -> list[str]:
    config, layout, lines = job.config, job.layout, _ways_to_shrink_encoder_state(job)
    if config.parallel.keep_weights_gathered is True:
        lines.append("parallel.keep_weights_gathered=false")
    if max(layout.size("replicate"), layout.size("expert_replicate")) > 1:
        lines.append("sharding over all ranks: parallel=fsdp, or an ep*_fsdp preset")
    if job.trains and not config.lora and config.optimizer.has_state:
        if config.optimizer.state_dtype != "int8":
            lines.append("optimizer.state_dtype=bf16 or int8, which round the optimizer's state")
        if config.optimizer.master_dtype != "bf16":
            lines.append("optimizer.master_dtype=bf16, which rounds the weights and gradients")
    if job.device_type != "cpu" and not config.fsdp_plan.cpu_offload:
        lines.append(
            "optimizer.cpu_offload=1, or for more gain and cost fsdp_plan.cpu_offload=true"
        )
    hardware = "machines" if job.device_type == "cpu" else "GPUs"
    lines.append(f"more {hardware} to shard over (ranks now: {job.world_size})")
    return lines


def _size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"


def _usage_table(usage: dict[str, int]) -> list[str]:
    rows = [(_size(size), kind) for kind, size in usage.items()]
    return [f"  {line}" for line in table(rows, "rl")]


def _advice(remedies: list[str]) -> list[str]:
    planning = "`meshmoe plan`, with the same arguments, lists the layouts that fit."
    return ["These would help:", *(f"  {remedy}" for remedy in remedies), planning]
