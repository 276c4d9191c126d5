"""Puts a pretrained model's settings, or those of `checkpoint.init_from`, under the user's own."""

import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from meshmoe.models.config import ModelConfig, RopeScaling
from meshmoe.models.families.config_in import Unsupported, read_config
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.compose.conflicts import Layer, chosen
from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.config.schema import flatten, key_types, key_value, parse, set_keys, to_plain
from meshmoe.trainer.data.tokenizer import BYTES
from meshmoe.trainer.errors import UserError

_KEY, _TOKENIZER, _SCALING = "model.path", "data.tokenizer", "model.rope.scaling"
_LENGTH = "model.max_position_embeddings"
_REVISION = "model.revision"


def loads_settings(plain: dict[str, Any]) -> bool:
    values = dict(flatten(plain))
    if values.get("checkpoint.init_from") and values.get("checkpoint.resume_from"):
        return False  # parsing refuses the pair
    return any(values.get(key) is not None for key in (_KEY, "checkpoint.init_from"))


def fill_in(
    plain: dict[str, Any],
    layers: Sequence[Layer],
    typed: Mapping[str, str],
    *,
    runs: bool,
    job_dir: str | None = None,
) -> None:
    """Changes `plain`, which `layers` and the command line's `typed` overrides have composed.

    Unless the config `runs`, a preset's shape stands in for a model that cannot be reached.
    `job_dir` is the folder of a sweep's job, which stands for `run_dir`.
    """
    layers = chosen(layers, typed)
    given = given_keys(layers, typed)
    preset = any(layer.name.startswith("model/") for layer in layers)
    values = dict(flatten(plain))
    keys = _KEY, _REVISION, "checkpoint.init_from", "checkpoint.resume_from", "run_dir"
    path, revision, start, branch, run_dir = (key_value(key, values.get(key)) for key in keys)
    run_dir = job_dir or run_dir
    if revision is not None and (path is None or Path(path).is_dir()):
        raise UserError(f"{_REVISION} has no effect unless {_KEY} is a hub name. Set it to null.")
    try:
        if path is not None:
            ignored = key_value("model.ignore_settings", values.get("model.ignore_settings", []))
            if not hub.is_commit(revision):
                revision = _recorded_commit(path, [run_dir, branch, start]) or revision
            loaded = _of_a_pretrained_model(path, revision, ignored)
        else:
            loaded = _of_a_checkpoint("checkpoint.init_from", start)
    except UserError as error:
        if not runs and path and values.get("model.vocab_size") and "model.path" not in typed:
            print(f"warning: {error}\nThe shape is that of the model's preset.", file=sys.stderr)
            return
        # A run with checkpoints of its own needs its source no more.
        if run_dir is None or not history.saved_steps(Path(run_dir).absolute()):
            raise
        loaded = _of_a_checkpoint("run_dir", run_dir)
    if preset and path is None:
        loaded = {key: value for key, value in loaded.items() if key == _TOKENIZER}
    else:
        loaded = dict(flatten(to_plain(ModelConfig()), "model")) | loaded
        _require_named_classes(loaded, values, given)
        _give_way(loaded, values, given)
    if values.get(_TOKENIZER) is None and _TOKENIZER not in typed:  # as data=tokens leaves it
        given = {*given} - {_TOKENIZER}
    given = {*given} - {_REVISION}  # a branch or tag gives way to its commit
    if path is None and _KEY in given:
        loaded.pop(_REVISION, None)
    set_keys(plain, {key: value for key, value in loaded.items() if not is_within(key, given)})


def pretrained_config(name: str) -> ModelConfig:
    """Return the settings of a Hugging Face model, with no run around it."""
    plain: dict[str, Any] = {}
    set_keys(plain, _of_a_pretrained_model(key_value(_KEY, name), None, []) | {_KEY: name})
    return parse(ModelConfig, plain["model"], "model.")


def _require_named_classes(loaded: dict[str, Any], values: dict[str, Any], given: set[str]) -> None:
    """Refuse a class that only a checkpoint names. Its arguments are for that class alone."""
    for section in ("model", "model.moe.router"):
        key = f"{section}._target_"
        if key not in given and loaded[key] is not None:
            raise UserError(
                f"The checkpoint needs the class {loaded[key]!r}, and importing that runs its "
                f"code. If you trust it, name it as {key}."
            )
        if values.get(key) != loaded[key]:
            for argument in [one for one in loaded if one.startswith(f"{section}.arguments")]:
                del loaded[argument]


def given_keys(layers: Sequence[Layer], typed: Mapping[str, str]) -> set[str]:
    given = {key for layer in layers for key in layer.values}
    for key, text in typed.items():
        if "." in key or key in key_types():
            given |= {name for name, _ in flatten(_mapping(text), key)}
    return given


def _mapping(text: str) -> Any:
    """An override such as `model.rope={theta:5}` sets only the keys that it names."""
    return (
        OverridesParser.create().parse_override(f"key={text}").value() if text[:1] == "{" else None
    )


def _give_way(loaded: dict[str, Any], values: dict[str, Any], given: Collection[str]) -> None:
    """Drops what would contradict the user's settings."""

    def changed(key: str) -> bool:
        return is_within(key, given) and values.get(key) != loaded[key]

    if changed(f"{_SCALING}.kind"):
        loaded |= flatten(to_plain(RopeScaling()), _SCALING)
    kind = (values if changed(f"{_SCALING}.kind") else loaded).get(f"{_SCALING}.kind")
    if changed(_LENGTH) and kind in ("llama3", "yarn"):  # the new length is the stretched one
        original = f"{_SCALING}.original_max_position_embeddings"
        loaded[original] = loaded[original] or loaded[_LENGTH]
    if changed("model.sliding_window") and values.get("model.sliding_window") is None:
        loaded["model.sliding_layers"] = None
    if changed("model.upcycle") and loaded["model.moe.num_experts"] and not loaded["model.upcycle"]:
        raise UserError("model.upcycle=true is for a dense model, and this one has experts.")


def _recorded_commit(name: str, starts: Sequence[str | None]) -> str | None:
    """Return the commit of `name` in the first of `starts` that is a checkpoint, or has one."""
    for state in filter(None, map(history.newest_state, starts)):
        model = state.config["model"]
        return model.get("revision") if model.get("path") == name else None
    return None


def _of_a_pretrained_model(name: str, revision: str | None, ignored: list[str]) -> dict[str, Any]:
    commit = hub.resolve(_KEY, name, revision)
    folder = hub.small_files(_KEY, name, commit)
    if not (file := folder / hub.CONFIG).exists():
        ours = history.is_checkpoint(folder) or history.saved_steps(folder)
        hint = " For a meshmoe run or checkpoint, use checkpoint.init_from." * bool(ours)
        raise UserError(f"{_KEY}: {name} has no {hub.CONFIG}.{hint}")
    try:
        keys = read_config(hub.read_json(_KEY, file), ignored)
    except Unsupported as error:
        raise UserError(f"{_KEY}: {name}'s {hub.CONFIG} {error}") from None
    keys["revision"] = commit
    has_tokenizer = any((folder / one).exists() for one in hub.TOKENIZER_FILES)
    return {f"model.{key}": value for key, value in keys.items()} | (
        {_TOKENIZER: name} if has_tokenizer else {}
    )


def _of_a_checkpoint(key: str, path: str) -> dict[str, Any]:
    if Path(path, hub.CONFIG).exists() and not history.is_checkpoint(Path(path)):
        raise UserError(
            f"{key}: {path} is a Hugging Face model. Use model=pretrained {_KEY}={path}"
        )
    checkpoint = history.newest_good(history.candidates(key, path), lambda _: None).checkpoint
    model = parse(ModelConfig, checkpoint.state.config["model"], "model.")
    keys = dict(flatten(to_plain(model), "model"))
    if not model.moe_layers:  # its width must not follow from the keys of new experts
        keys |= {"model.ffn_hidden_size": model.dense_width, "model.expansion_ratio": None}
        keys["model.moe.ffn_hidden_size"] = None
    if name := checkpoint.state.tokenizer.get("name"):
        keys[_TOKENIZER] = BYTES if name == BYTES else str(checkpoint.folder)
    return keys
