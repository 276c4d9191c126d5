"""transformers' Qwen3-MoE in the shape of one of our configs, and its best training loop."""

import time
from typing import Any

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from models.config import ModelConfig
from trainer.config.job import Job
from trainer.data.corpus import open_corpus
from trainer.data.loader import Loader
from trainer.metrics.tally import peak_memory_bytes
from trainer.optim.schedule import lr_factor
from trainer.parallel.fsdp import DTYPES


def qwen3_moe(model: ModelConfig, experts_implementation: str) -> Any:
    config = Qwen3MoeConfig(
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
    return Qwen3MoeForCausalLM(config)


def train_peer(job: Job) -> list[dict[str, float]]:
    """One row a step, with the keys of metrics.jsonl. Same batches, schedule and clipping."""
    config, device = job.config, torch.device(job.device_type)
    torch.manual_seed(config.seed)
    model = qwen3_moe(config.model, "grouped_mm").to(device)
    settings = config.optimizer
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=settings.betas, weight_decay=settings.weight_decay, fused=True
    )
    size, samples = config.train.global_batch_size, open_corpus(config).train
    loader = Loader(model.config.vocab_size, size, size, 0, 1, device)
    rows = []
    for step in range(1, job.steps + 1):
        started = time.perf_counter()
        (batch,) = loader.training(samples, (step - 1) * size, config.seed)
        labels = batch.labels.contiguous()
        with torch.autocast(device.type, DTYPES[job.precision], enabled=job.precision != "fp32"):
            out = model(batch.tokens, labels=labels, shift_labels=labels, output_router_logits=True)
        out.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.train.max_grad_norm or torch.inf)
        optimizer.param_groups[0]["lr"] = settings.lr * lr_factor(config.schedule, step, job.steps)
        optimizer.step()
        optimizer.zero_grad()
        loss = out.loss.item()
        del out
        speed = labels.numel() / (time.perf_counter() - started)
        memory = peak_memory_bytes(device)
        rows.append({"loss": loss, "tokens_per_second": speed, "peak_memory_bytes": memory})
    return rows
