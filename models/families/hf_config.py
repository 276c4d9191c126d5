"""Reads a config.json, as transformers 4 or 5 writes it, without overlooking any setting.

A setting that we skipped in silence would give a model that loads but computes something else.
So `HFConfig` records which keys a family reads, and then refuses any other key that is turned on
and is not known to be irrelevant.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

# Keys that cannot change the logits: metadata, generation settings, and derived values.
_IRRELEVANT = re.compile(
    r"_.*|.*_version|.*_token_id|unsloth.*|output_.*|(torch_)?dtype|use_cache|auto_map|return_dict"
    r"|pretraining_tp|ep_size|is_llama_config|transformers\.js_config|tokenizer_class|id2label"
    r"|label2id|gradient_checkpointing|max_(sequence_|new_|window_)?(length|tokens|layers)|top_[kp]"
    r"|(num_beam|num_return_).*|temperature|typical_p|do_sample|(length|repetition)_penalty"
    r"|tie_encoder_decoder|is_decoder|qk_head_dim|num_(nextn_predict|mtp)_layers|finetuned"
    r"|(use_)?mtp(_.*)?|num_mtp_modules"
)
# Keys of which we implement one value. Any other value is refused, even 0 or false.
_ONLY_VALUE = {
    "partial_rotary_factor": 1,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "seq_aux": True,
    "is_causal": True,
}
_NEAREST_SETTING = {"router_jitter_noise": "model.moe.router.jitter, which draws different noise"}


class UnsupportedConfig(ValueError):
    """A config that we cannot load. The message continues a sentence that names the file."""


class HFConfig:
    """The contents of a config.json, with a record of the keys that have been read.

    `defaults` are what transformers uses for keys that the file leaves out. `spellings` maps the
    usual names of keys to those that this family uses instead.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        defaults: Mapping[str, Any],
        spellings: Mapping[str, str] | None = None,
    ) -> None:
        self._spellings = spellings or {}
        self._values = values
        self._defaults = defaults
        self._read: set[str] = set()

    def get(self, key: str, *aliases: str) -> Any:
        """Return the value of `key` or of its first alias present, else its default or None."""
        self.accept(key, self.spelling(key), *aliases)
        for name in (self.spelling(key), *aliases):
            if name in self._values:
                return self._values[name]
        return self._defaults.get(key)

    def spelling(self, key: str) -> str:
        """Return the name that this family gives a key."""
        return self._spellings.get(key, key)

    def require(self, key: str, *values: Any) -> None:
        """Refuse a key that is present with another value than these."""
        if (value := self.get(key)) is not None and value not in values:
            raise not_implemented(key, value, f"It has {json.dumps(values[0])}.")

    def __getitem__(self, key: str) -> Any:
        """Return the value of a required key."""
        value = self.get(key)
        if value is None:
            raise UnsupportedConfig(f"does not give {self.spelling(key)}.")
        return value

    def accept(self, *keys: str) -> None:
        """Allow these keys to have any value, because they change nothing in this family."""
        self._read.update(keys)

    def refuse_unread_keys(self, prefix: str = "") -> None:
        """Raise for the first key that has not been read and could change the model."""
        for key, value in self._values.items():
            if key in self._read or _IRRELEVANT.fullmatch(key) or value is None:
                continue
            matters = value != _ONLY_VALUE[key] if key in _ONLY_VALUE else bool(value)
            if matters:
                raise not_implemented(f"{prefix}{key}", value)


def not_implemented(key: str, value: Any, remedy: str = "") -> UnsupportedConfig:
    """Return the error for a setting that we lack. The default remedy is to ignore the key."""
    if not remedy:
        remedy = f"To go on as if it were not there, add model.ignore_settings=[{key}]."
        if key in _NEAREST_SETTING:
            remedy += f" The nearest is {_NEAREST_SETTING[key]}."
    return UnsupportedConfig(
        f"sets {key} to {json.dumps(value)[:200]}, which meshmoe does not implement.\n{remedy}"
    )


def without_keys(
    values: Mapping[str, Any], ignored: Collection[str], prefix: str = ""
) -> dict[str, Any]:
    """Return a config without the `ignored` keys. A nested key is written `parent.key`."""
    return {
        key: without_keys(value, ignored, f"{key}.") if isinstance(value, dict) else value
        for key, value in values.items()
        if f"{prefix}{key}" not in ignored
    }
