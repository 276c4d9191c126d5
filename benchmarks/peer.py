"""Trains transformers' Qwen3-MoE, Qwen3.5, Qwen3-VL or gpt-oss in the shape of one of our configs.

python -m benchmarks.peer KIND [--our-allocator] [overrides]

Prints its rows as JSON, with the keys of metrics.jsonl and at the same steps.
"""

import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm, parametrize
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
)

from benchmarks import peer_megablocks
from benchmarks.machine import clock
from benchmarks.rows import make_job
from benchmarks.runs import Rows
from meshmoe.launch.cpu import keep_freed_memory
from meshmoe.launch.rank import Rank, RankFailure
from meshmoe.models.config import ModelConfig, VisionConfig
from meshmoe.models.families.registry import choose_family
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.data.loader import Batch, Loader
from meshmoe.trainer.engine.ranks import run_on_ranks
from meshmoe.trainer.metrics.tally import peak_memory_bytes
from meshmoe.trainer.optim.schedule import lr_factor
from meshmoe.trainer.parallel.fsdp.units import DTYPES
from meshmoe.trainer.parallel.world import init_distributed

KINDS = {
    "autocast": "under autocast, which does not reach grouped_mm: the experts compute in fp32",
    "cast": "the same, with the experts' weights cast too",
    "compiled": "cast, under torch.compile",
    "megablocks": "cast, with MegaBlocks' dMoE for each MoE block",
    "fsdp": "under FSDP2, with a unit for each layer",
    "ep": "under transformers' own expert parallelism and FSDP2 plan",
    "peft": "model.path, frozen in the run's precision, with PEFT's LoRA where lora=all puts it",
}


def qwen3_config(model: ModelConfig, experts_implementation: str) -> Any:
    """Return the transformers config that matches one of ours."""
    return Qwen3MoeConfig(
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        num_hidden_layers=model.num_layers,
        num_attention_heads=model.num_attention_heads,
        num_key_value_heads=model.key_value_heads,
        head_dim=model.head_size,
        rms_norm_eps=model.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": model.rope.theta},
        tie_word_embeddings=model.tie_embeddings,
        initializer_range=model.init_std,
        intermediate_size=model.dense_width,
        mlp_only_layers=[n for n in range(model.num_layers) if n not in model.moe_layers],
        num_experts=model.moe.num_experts,
        num_experts_per_tok=model.moe.top_k,
        moe_intermediate_size=model.expert_width,
        norm_topk_prob=model.moe.renormalizes,
        # Its balance loss is top_k when the load is even; ours is 1 for each layer.
        router_aux_loss_coef=model.moe.balance_weight * len(model.moe_layers) / model.moe.top_k,
        use_cache=False,
        experts_implementation=experts_implementation,
    )


def qwen3_moe(model: ModelConfig, experts_implementation: str) -> Any:
    """Return a transformers model that matches our config, with random weights."""
    return Qwen3MoeForCausalLM(qwen3_config(model, experts_implementation))


def _of_family(model: ModelConfig, seq_length: int) -> Any:
    """Return the transformers model that our config would be exported as, with random weights."""
    keys = choose_family(model, None, for_vllm=False).write_config(model, seq_length)
    config = AutoConfig.for_model(**keys)
    config.get_text_config().use_cache = False
    auto = AutoModelForImageTextToText if model.vision else AutoModelForCausalLM
    return auto.from_config(config, experts_implementation="grouped_mm")


def _image_inputs(batch: Batch, vision: VisionConfig) -> dict[str, Tensor]:
    """Return what transformers' processor would, and the positions, which it then need not find."""
    if not batch.images or batch.mrope_positions is None:
        return {}
    patches = torch.cat([torch.from_numpy(image.patches()) for image in batch.images])
    mean, std = (torch.tensor(one)[:, None, None] for one in (vision.image_mean, vision.image_std))
    pixels = ((patches / 255 - mean) / std).repeat_interleave(vision.temporal_patch_size, 1)
    grids = torch.tensor([[1, *image.grid] for image in batch.images])
    return {
        "pixel_values": pixels.flatten(1).to(batch.tokens.device),
        "image_grid_thw": grids.to(batch.tokens.device),
        "position_ids": batch.mrope_positions.permute(2, 0, 1),
    }


class _Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype)


def _cast_experts(model: Any, dtype: torch.dtype) -> None:
    """Cast the experts' fp32 weights for each use, as autocast does for a linear layer."""
    for name, _ in list(model.named_parameters()):
        if ".experts." in name:
            owner, _, weight = name.rpartition(".")
            module = model.get_submodule(owner)
            parametrize.register_parametrization(module, weight, _Cast(dtype), unsafe=True)


def _under_fsdp(model: Any, job: Job) -> Any:
    plan = job.config.fsdp_plan
    mesh = init_device_mesh(job.device_type, (job.layout.world_size,))
    policy = MixedPrecisionPolicy(DTYPES[job.precision], DTYPES[plan.reduce_dtype])
    reshard = plan.reshard_after_forward is not False
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    return fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)


def _under_transformers_ep(model: Any, job: Job, device: torch.device) -> Any:
    """Reload the model with expert parallelism: transformers shards only while it loads."""
    from transformers.distributed import DistributedConfig

    os.environ["LOCAL_RANK"] = str(device.index or 0)  # it picks its GPU by this
    ranks, mixed = job.layout.world_size, job.precision == "bf16"
    plan = DistributedConfig(fsdp_size=ranks, ep_size=ranks, fsdp_mixed_precision=mixed)
    return Qwen3MoeForCausalLM.from_pretrained(
        None,
        config=model.config,
        state_dict=model.state_dict(),
        dtype=torch.float32,
        experts_implementation="grouped_mm",
        distributed_config=plan,
    ).train()


def _with_peft(job: Job, device: torch.device) -> Any:
    from peft import LoraConfig, get_peft_model

    model = AutoModelForCausalLM.from_pretrained(
        job.config.model.path,
        dtype=DTYPES[job.precision],
        experts_implementation="grouped_mm",
        use_cache=False,
    )
    adapters = LoraConfig(
        r=job.config.lora.rank,
        lora_alpha=job.config.lora.alpha,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    return get_peft_model(model.to(device), adapters).train()


def build_peer(job: Job, kind: str, device: torch.device) -> Any:
    """Build the peer's model in one of the `KINDS` of set-up."""
    config = job.config.model
    torch.manual_seed(job.config.seed)
    if kind == "peft":
        return _with_peft(job, device)
    with device:
        if config.recurrent_shapes or config.attention_sinks or config.vision:
            model = _of_family(config, job.config.train.seq_length)
        else:
            model = qwen3_moe(config, "grouped_mm")
    if kind == "fsdp":
        return _under_fsdp(model, job)
    if kind == "ep":
        return _under_transformers_ep(model, job, device)
    if kind == "megablocks":
        for layer in (model.model.layers[number] for number in config.moe_layers):
            layer.mlp = peer_megablocks.dropless_copy(layer.mlp, config, balances=True)
    if kind != "autocast" and job.precision != "fp32":
        _cast_experts(model, DTYPES[job.precision])
    if kind == "compiled":
        model.compile()
    return model


def _backward(model: Any, job: Job, kind: str, batch: Batch) -> Tensor:
    """Run one micro-batch, and return its term of the logged loss, without the auxiliary loss."""
    labels, transformers_router = batch.labels.contiguous(), kind != "megablocks"
    mixed = job.precision != "fp32" and kind not in ("fsdp", "ep")  # FSDP2 casts the weights
    with torch.autocast(job.device_type, torch.bfloat16, enabled=mixed):
        out = model(
            batch.tokens,
            labels=labels,
            shift_labels=labels,
            output_router_logits=transformers_router,
            **_image_inputs(batch, job.config.model.vision),
        )
    if transformers_router:
        loss, balance = out.loss, model.config.get_text_config().router_aux_loss_coef * out.aux_loss
    else:
        balance = peer_megablocks.take_balance_loss(model)
        loss = out.loss + balance
    del out  # or its logits would stay through the backward pass
    (loss / job.micro_batches).backward()
    return (loss - balance).detach() / job.micro_batches


def _clip(meshes: list[list[nn.Parameter]], max_norm: float) -> None:
    """Clip gradients by their global norm. `clip_grad_norm_` refuses weights on several meshes."""
    norms = [get_total_norm([w.grad for w in mesh if w.grad is not None]) for mesh in meshes]
    unsharded = [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]
    total = torch.linalg.vector_norm(torch.stack(unsharded))
    for mesh in meshes:
        clip_grads_with_norm_(mesh, max_norm, total)


def train_peer(job: Job, kind: str, device: torch.device) -> Rows:
    """Train with the trainer's batches, schedule, clipping and timed span. This is a collective."""
    return list(logged_steps(job, kind, device))


def logged_steps(job: Job, kind: str, device: torch.device) -> Iterator[dict[str, float]]:
    """Do what `train_peer` does, and yield each row. The clock stands still until the next."""
    config, rank, ranks = job.config, dist.get_rank(), dist.get_world_size()
    train, settings = config.train, config.optimizer
    model = build_peer(job, kind, device)
    meshes: dict[Any, list[nn.Parameter]] = {}
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        meshes.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
    optimizer = torch.optim.AdamW(
        [{"params": weights} for weights in meshes.values()],
        betas=settings.betas,
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        fused=True,
    )
    size, samples = train.global_batch_size, open_corpus(config).train
    vocabulary, vision = model.config.get_text_config().vocab_size, config.model.vision
    sizes = vocabulary, size, job.micro_batch_size, rank, ranks
    loader = Loader(*sizes, device, bool(vision), vision.merge_size)
    seed = config.seed if config.data.shuffle else None
    logged, started = 0, clock(device)
    for step in range(1, job.steps + 1):
        batches = loader.training(samples, (step - 1) * size, seed)
        losses = [_backward(model, job, kind, batch) for batch in batches]
        if train.max_grad_norm is not None:
            _clip(list(meshes.values()), train.max_grad_norm)
        for group in optimizer.param_groups:
            group["lr"] = settings.lr * lr_factor(config.schedule, step, job.steps)
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, job.steps) or step % train.log_every == 0:
            speed = (step - logged) * size * train.seq_length / (clock(device) - started)
            yield {"step": step, "tokens_per_second": speed, **_over_ranks(losses, device)}
            logged, started = step, clock(device)


def _over_ranks(losses: list[Tensor], device: torch.device) -> dict[str, float]:
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, (float(sum(losses)), peak_memory_bytes(device)))
    loss, memory = zip(*gathered, strict=True)
    return {"loss": sum(loss) / len(loss), "peak_memory_bytes": max(memory)}


def _on_rank(job: Job, kind: str, our_allocator: bool, rank: Rank) -> Rows:
    if our_allocator:
        keep_freed_memory()
    with init_distributed(rank, job.device_type, job.config.parallel.timeout_seconds) as device:
        return train_peer(job, kind, device)


def main() -> None:
    kind, *overrides = sys.argv[1:] or [""]
    if kind not in KINDS:
        sys.exit("\n".join(["KIND is one of:", *(f"  {k}: {v}" for k, v in KINDS.items())]))
    our_allocator = overrides[:1] == ["--our-allocator"]
    if our_allocator:
        overrides = overrides[1:]
    job = make_job(overrides)
    try:
        print(json.dumps(run_on_ranks(partial(_on_rank, job, kind, our_allocator), job)))
    except RankFailure as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
