"""Inherits the model's settings from a Hugging Face model, or from `checkpoint.init_from`.

The loaded settings replace the defaults, and the keys that the user has set win over both. So
`model.path=NAME model.moe.top_k=4` is that model's architecture with one change.
"""

import logging
from collections.abc import Collection, Sequence
from typing import Any

from meshmoe.models.config import ModelConfig, RopeScaling
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.compose.provenance import Provenance
from meshmoe.trainer.config.fine_tuning import ALL_LAYERS
from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.config.schema import by_key, flatten, parse, set_keys, to_plain, validate_key
from meshmoe.trainer.data.tokenizer import BYTES
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained.settings import pretrained_settings
from meshmoe.trainer.stores import absolute, is_folder

logger = logging.getLogger(__name__)

_PATH = "model.path"
_REVISION = "model.revision"
_ROPE_SCALING = "model.rope.scaling"
_CONTEXT_LENGTH = "model.max_position_embeddings"
_TOKENIZER = "data.tokenizer"
_ADAPTED = "lora.apply_modules"
_INIT_FROM = "checkpoint.init_from"
_RESUME_FROM = "checkpoint.resume_from"


def loads_model(values: dict[str, Any]) -> bool:
    """Return whether the config names a model or a checkpoint to inherit settings from."""
    flat = dict(flatten(values))
    if flat.get(_INIT_FROM) and flat.get(_RESUME_FROM):
        return False  # validation refuses the pair
    return flat.get(_PATH) is not None or flat.get(_INIT_FROM) is not None


def inherit_model(
    values: dict[str, Any], provenance: Provenance, *, will_run: bool, job_dir: str | None
) -> None:
    """Write the loaded model's settings into `values`, except at keys that the user has set."""
    flat = dict(flatten(values))
    path, revision, init_from, resume_from, run_dir = (
        validate_key(key, flat.get(key))
        for key in (_PATH, _REVISION, _INIT_FROM, _RESUME_FROM, "run_dir")
    )
    run_dir = job_dir or run_dir
    for key, place in (("run_dir", run_dir), (_RESUME_FROM, resume_from)):
        absolute(place or ".", key)  # refuse a store once, before each default asks it in vain
    if revision is not None and (path is None or is_folder(path)):
        raise UserError(f"{_REVISION} has no effect unless {_PATH} is a hub name. Set it to null.")
    try:
        if path is None:
            loaded = _checkpoint_settings(_INIT_FROM, init_from)
        else:
            ignored = validate_key("model.ignore_settings", flat.get("model.ignore_settings", []))
            if not hub.is_commit(revision):  # a branch may have moved since the run began
                revision = _recorded_commit(path, [run_dir, resume_from, init_from]) or revision
            loaded = pretrained_settings(path, revision, ignored)
    except UserError as error:
        # A preset that names a model also has its shape, which is enough to plan or to show.
        from_preset = path and flat.get("model.vocab_size") and _PATH not in provenance.command_line
        if from_preset and not will_run:
            logger.warning("%s\nThe shape is that of the model's preset.", error)
            return
        # A run that has saved a checkpoint no longer needs the model that it started from.
        if run_dir is None or not history.saved_steps(absolute(run_dir, "run_dir")):
            raise
        loaded = _checkpoint_settings("run_dir", run_dir)

    explicit = provenance.explicit_keys()
    has_model_preset = any(file.name.startswith("model/") for file in provenance.explicit_files())
    if has_model_preset and path is None:  # the preset gives the architecture
        loaded = {key: value for key, value in loaded.items() if key == _TOKENIZER}
    else:
        loaded = dict(flatten(to_plain(ModelConfig()), "model")) | loaded
        _require_trusted_classes(loaded, flat, explicit)
        _reconcile(loaded, flat, explicit)
    if flat.get(_TOKENIZER) is None and _TOKENIZER not in provenance.command_line:
        explicit.discard(_TOKENIZER)  # a preset such as data=tokens has set it to null
    explicit.discard(_REVISION)  # a branch or tag is replaced by its commit
    if path is None and _PATH in explicit:
        loaded.pop(_REVISION, None)
    set_keys(values, {key: value for key, value in loaded.items() if not is_within(key, explicit)})


def inherit_adapters(values: dict[str, Any], explicit: Collection[str]) -> None:
    """Turn LoRA on for a PEFT adapter, or as in the checkpoint that the run starts from."""
    flat, loaded = dict(flatten(values)), dict[str, Any]()
    if flat.get("lora.path"):
        loaded = {_ADAPTED: [ALL_LAYERS]}
    starts = (validate_key(key, flat.get(key)) for key in (_INIT_FROM, _RESUME_FROM))
    parent = history.newest_state(next(filter(None, starts), None))
    if parent and by_key(parent.config, [_ADAPTED]).get(_ADAPTED):
        loaded = by_key(parent.config, [_ADAPTED, "lora.rank", "lora.alpha", "lora.base_dtype"])
    if _ADAPTED not in explicit or flat.get(_ADAPTED):  # unless the user has chosen lora=none
        set_keys(values, {key: one for key, one in loaded.items() if key not in explicit})


def _checkpoint_settings(key: str, path: str) -> dict[str, Any]:
    """Return the model's and the tokenizer's dotted keys in the checkpoint that `key` names."""
    folder = absolute(path, key)
    if (folder / hub.CONFIG).exists() and not history.is_checkpoint(folder):
        raise UserError(
            f"{key}: {path} is a Hugging Face model. Use model=pretrained {_PATH}={path}"
        )
    checkpoint = history.newest_good(history.candidates(key, path), lambda _: None).checkpoint
    model = parse(ModelConfig, checkpoint.state.config["model"], "model.").without_fp8()
    settings = dict(flatten(to_plain(model), "model"))
    if not model.moe_layers:  # pin the dense width, or upcycling's expert keys would change it
        settings["model.ffn_hidden_size"] = model.dense_width
        settings["model.expansion_ratio"] = None
        settings["model.moe.ffn_hidden_size"] = None
    if name := checkpoint.state.tokenizer.get("name"):
        settings[_TOKENIZER] = BYTES if name == BYTES else str(checkpoint.folder)
    return settings


def _recorded_commit(name: str, folders: Sequence[str | None]) -> str | None:
    """Return the hub commit of `name` that the first checkpoint among `folders` recorded."""
    for folder in folders:
        if state := history.newest_state(folder):
            model = state.config["model"]
            return model.get("revision") if model.get("path") == name else None
    return None


def _require_trusted_classes(
    loaded: dict[str, Any], flat: dict[str, Any], explicit: Collection[str]
) -> None:
    """Refuse a class that only a checkpoint names, and drop the arguments of a replaced class."""
    for section in ("model", "model.moe.router"):
        key = f"{section}._target_"
        if key not in explicit and loaded[key] is not None:
            raise UserError(
                f"The checkpoint needs the class {loaded[key]!r}, and importing that runs its "
                f"code. If you trust it, name it as {key}."
            )
        if flat.get(key) != loaded[key]:
            for argument in [name for name in loaded if name.startswith(f"{section}.arguments")]:
                del loaded[argument]


def _reconcile(loaded: dict[str, Any], flat: dict[str, Any], explicit: Collection[str]) -> None:
    """Adjust the loaded settings that depend on a key which the user has changed."""

    def changed(key: str) -> bool:
        return is_within(key, explicit) and flat.get(key) != loaded[key]

    kind_key = f"{_ROPE_SCALING}.kind"
    scaling_kind = loaded[kind_key]
    if changed(kind_key):  # the loaded parameters belong to another kind of RoPE scaling
        scaling_kind = flat.get(kind_key)
        loaded |= flatten(to_plain(RopeScaling()), _ROPE_SCALING)
    if changed(_CONTEXT_LENGTH) and scaling_kind in ("llama3", "yarn"):
        # The user's length is the extended one, and these kinds also need the original.
        original = f"{_ROPE_SCALING}.original_max_position_embeddings"
        loaded[original] = loaded[original] or loaded[_CONTEXT_LENGTH]
    if changed("model.sliding_window") and flat.get("model.sliding_window") is None:
        loaded["model.sliding_layers"] = None
    if changed("model.upcycle") and loaded["model.moe.num_experts"] and not loaded["model.upcycle"]:
        raise UserError("model.upcycle=true is for a dense model, and this one has experts.")
