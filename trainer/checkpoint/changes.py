"""Compares a run's config with that of the checkpoint from which it continues.

Each config key declares what a resume may do with it: a `free` key may change silently, a
`reported` key with a warning, and a `fixed` key only in a branch.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshmoe.models.config.fields import OnResume
from meshmoe.trainer.config.layout import KEYS
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import flatten, resume_rules, to_plain

WEIGHT_SOURCE_KEYS = "model.path", "checkpoint.init_from", "checkpoint.resume_from"

# Keys that decide which tensors the model has, and their shapes.
_SHAPE_KEYS = (
    *(f"model.{key}" for key in ("hidden_size", "num_layers", "head_dim", "vocab_size")),
    *(f"model.{key}" for key in ("num_attention_heads", "num_query_groups", "tie_embeddings")),
    *(f"model.{key}" for key in ("ffn_hidden_size", "expansion_ratio")),
    *(f"model.moe.{key}" for key in ("num_experts", "ffn_hidden_size", "gated")),
    *(f"model.moe.{key}" for key in ("num_shared_experts", "shared_expert_gate")),
    *(f"model.moe.{key}" for key in ("first_dense_layers", "dense_every", "moe_every")),
    *(f"model.moe.{key}" for key in ("dense_layers", "shared_ffn_hidden_size", "router._target_")),
    *(f"model.{key}" for key in ("qk_norm", "attention_bias", "latent.", "_target_")),
    *(f"model.{key}" for key in ("token_mixers", "single_sublayer", "delta_net.", "mamba.")),
    *(f"model.{key}" for key in ("full_attention.", "mtp.num_layers", "moe.latent_size")),
    *(
        f"model.vision.{key}"
        for key in ("num_", "hidden", "ffn_", "patch_", "temporal", "merge", "deep")
    ),
)
# Keys that decide which tokens a rank routes together.
_BATCH_SPLIT_KEYS = (
    *(
        "parallel.world_size",
        "train.micro_batch_size",
        "vision_plan.kind",
        "vision_plan.world_size",
    ),
    *(key for axis, key in KEYS.items() if axis not in ("data", "fsdp", "expert_fsdp")),
)


class ConfigDiff:
    """The keys that differ. Each method returns lines such as `optimizer.lr: 0.003 -> 0.001`."""

    def __init__(self, saved: Mapping[str, Any], config: RunConfig) -> None:
        # A key that is newer than the checkpoint had, in effect, its default.
        self.saved = dict(flatten(to_plain(RunConfig()))) | dict(flatten(saved))
        now = dict(flatten(to_plain(config)))
        self._lines = {
            key: f"{key}: {json.dumps(self.saved.get(key))} -> {json.dumps(now.get(key))}"
            for key in now | self.saved
            if not _equivalent(key, self.saved.get(key), now.get(key))
        }

    def under(self, *prefixes: str) -> list[str]:
        """Return the changes to keys that start with any of the prefixes."""
        return [line for key, line in self._lines.items() if key.startswith(prefixes)]

    def in_fixed_keys(self) -> list[str]:
        """Return the changes that a resume refuses."""
        return list(self._with_rule("fixed").values())

    def in_model(self) -> list[str]:
        """Return the changes to what the model computes. Its initialisation does not count."""
        return [
            line
            for key, line in self._with_rule("fixed").items()
            if key.startswith("model.") and key not in ("model.init_std", "model.upcycle")
        ]

    def in_model_shape(self) -> list[str]:
        """Return the changes that could explain a difference in the tensors' shapes."""
        # A dense layer's width may also follow from other keys, such as `top_k`.
        return self.under(*_SHAPE_KEYS) or self.in_model()

    def in_training(self) -> list[str]:
        """Return the changes to what is learnt. Paths do not count: tokens identify the data."""
        return [
            line
            for key, line in self._with_rule("fixed", "reported").items()
            if key not in WEIGHT_SOURCE_KEYS and not key.endswith(".path")
        ]

    def in_batch_split(self) -> list[str]:
        """Return the changes to how a batch is split over ranks and micro-batches."""
        return self.under(*_BATCH_SPLIT_KEYS)

    def _with_rule(self, *rules: OnResume) -> dict[str, str]:
        return {key: line for key, line in self._lines.items() if _rule_of(key) in rules}


def _rule_of(key: str) -> OnResume:
    """An entry of a mapping has the mapping's rule, and a key that no longer exists is free."""
    rules = resume_rules()
    while key and key not in rules:
        key = key.rpartition(".")[0]
    return rules.get(key, "free")


def _equivalent(key: str, saved: Any, now: Any) -> bool:
    if key in WEIGHT_SOURCE_KEYS:
        # A run with checkpoints no longer needs its source, and a path has many spellings.
        return now is None or (saved is not None and Path(saved).resolve() == Path(now).resolve())
    if key == "model.revision":  # None means unknown, which is no evidence of a change
        return None in (saved, now) or saved == now
    if key == "data.too_long":
        return (saved or "drop") == (now or "drop")
    return bool(saved == now)
