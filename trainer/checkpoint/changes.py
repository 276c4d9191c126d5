"""How a run's config differs from that of the checkpoint from which it goes on."""

import json
from collections.abc import Mapping
from typing import Any

from trainer.config.run import RunConfig
from trainer.config.schema import flatten, to_plain
from trainer.layout import KEYS

_SHAPE = (
    *(f"model.{key}" for key in ("hidden_size", "num_layers", "head_dim", "vocab_size")),
    *(f"model.{key}" for key in ("num_attention_heads", "num_query_groups", "tie_embeddings")),
    *(f"model.{key}" for key in ("ffn_hidden_size", "expansion_ratio")),
    *(f"model.moe.{key}" for key in ("num_experts", "ffn_hidden_size", "gated")),
    *(f"model.moe.{key}" for key in ("num_shared_experts", "shared_expert_gate")),
    *(f"model.moe.{key}" for key in ("first_dense_layers", "dense_every", "moe_every")),
    *(f"model.moe.{key}" for key in ("dense_layers", "shared_ffn_hidden_size", "router._target_")),
    *(f"model.{key}" for key in ("qk_norm", "attention_bias", "latent.", "_target_")),
)
_LEARNT = (
    *("seed", "precision", "model.", "data.", "optimizer.", "schedule."),
    *("train.seq_length", "train.global_batch_size", "train.max_grad_norm", "train.freeze"),
)
_PADDING = "model.make_vocab_size_divisible_by"
_BATCH_CUT = (
    *("parallel.world_size", "train.micro_batch_size"),
    *(key for axis, key in KEYS.items() if axis not in ("data", "fsdp", "expert_fsdp")),
)


class Changes:
    """Each method gives lines such as `optimizer.lr: 0.003 -> 0.001`."""

    def __init__(self, saved: Mapping[str, Any], config: RunConfig) -> None:
        # A key that came after the checkpoint was written had, in effect, its default.
        self.saved = dict(flatten(to_plain(RunConfig()))) | dict(flatten(saved))
        if self.saved["model.revision"] is None:  # unknown, so no change can be told
            self.saved["model.revision"] = config.model.revision
        dropped = dict.fromkeys(key for key in self.saved if key.startswith("data.sources."))
        self._lines = {
            key: f"{key}: {json.dumps(self.saved.get(key))} -> {json.dumps(value)}"
            for key, value in (dropped | dict(flatten(to_plain(config)))).items()
            if self.saved.get(key) != value
        }

    def _of(self, prefixes: tuple[str, ...], but: tuple[str, ...] = ()) -> list[str]:
        lines = self._lines.items()
        return [line for key, line in lines if key.startswith(prefixes) and key not in but]

    def of_shape(self) -> list[str]:
        """A dense layer's width may follow from other keys, such as `top_k`."""
        return self._of(_SHAPE) or self._of(("model.",))

    def of_model(self) -> list[str]:
        return self._of(("model.",), but=("model.init_std", "model.upcycle", _PADDING))

    def of_learning(self, *, same_data: bool) -> list[str]:
        paths = (key for key in self._lines if key.startswith("data.") and key.endswith(".path"))
        return self._of(
            _LEARNT, but=(_PADDING, *("data.kind", "data.tokenizer", *paths) * same_data)
        )

    def of_batch_cut(self) -> list[str]:
        return self._of(_BATCH_CUT)
