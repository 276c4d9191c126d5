"""How a run's config differs from that of the checkpoint from which it goes on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshmoe.models.config.fields import OnResume
from meshmoe.trainer.config.layout import KEYS
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import flatten, resume_rules, to_plain

ORIGINS = "model.path", "checkpoint.init_from", "checkpoint.resume_from"  # of the first weights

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
_BATCH_CUT = (
    *("parallel.world_size", "train.micro_batch_size"),
    *(key for axis, key in KEYS.items() if axis not in ("data", "fsdp", "expert_fsdp")),
)


def _rule(key: str) -> OnResume:
    """A name in a mapping has the mapping's rule. A key that is gone decides nothing any more."""
    rules = resume_rules()
    while key and key not in rules:
        key = key.rpartition(".")[0]
    return rules.get(key, "free")


def _means_the_same(key: str, saved: Any, now: Any) -> bool:
    if key in ORIGINS:  # a run with checkpoints needs no origin, and a path has many spellings
        return now is None or (saved is not None and Path(saved).resolve() == Path(now).resolve())
    if key == "model.revision":  # unknown on either side, so no change can be told
        return None in (saved, now) or saved == now
    if key == "data.too_long":
        return (saved or "drop") == (now or "drop")
    return bool(saved == now)


class Changes:
    """Each method gives lines such as `optimizer.lr: 0.003 -> 0.001`."""

    def __init__(self, saved: Mapping[str, Any], config: RunConfig) -> None:
        # A key that came after the checkpoint was written had, in effect, its default.
        self.saved = dict(flatten(to_plain(RunConfig()))) | dict(flatten(saved))
        now = dict(flatten(to_plain(config)))
        self._lines = {
            key: f"{key}: {json.dumps(self.saved.get(key))} -> {json.dumps(now.get(key))}"
            for key in now | self.saved
            if not _means_the_same(key, self.saved.get(key), now.get(key))
        }

    def of(self, *prefixes: str) -> list[str]:
        return [line for key, line in self._lines.items() if key.startswith(prefixes)]

    def _ruled(self, *rules: OnResume) -> dict[str, str]:
        return {key: line for key, line in self._lines.items() if _rule(key) in rules}

    def of_fixed_keys(self) -> list[str]:
        return list(self._ruled("fixed").values())

    def of_shape(self) -> list[str]:
        """A dense layer's width may follow from other keys, such as `top_k`."""
        return self.of(*_SHAPE) or self.of_model()

    def of_model(self) -> list[str]:
        lines, but = self._ruled("fixed").items(), ("model.init_std", "model.upcycle")
        return [line for key, line in lines if key.startswith("model.") and key not in but]

    def of_learning(self) -> list[str]:
        """Without the data's paths: data is known by its tokens."""
        lines = self._ruled("fixed", "reported").items()
        return [line for key, line in lines if key not in ORIGINS and not key.endswith(".path")]

    def of_batch_cut(self) -> list[str]:
        return self.of(*_BATCH_CUT)
