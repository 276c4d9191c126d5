"""Turns the values that Hydra has merged into a validated `RunConfig`.

Three steps fill in what the user has left open. None of them changes a key that the user set.

1. A pretrained model, or the checkpoint in `init_from`, supplies the model's settings.
2. The settings that the user has pinned are taken out of the planner's search space.
3. The remaining keys get defaults that suit the weights, the data or the run's checkpoint.
"""

from collections.abc import Sequence
from typing import Any, get_args

from meshmoe.models.config import VisionConfig
from meshmoe.trainer.compose import defaults, inherit
from meshmoe.trainer.compose.provenance import Provenance
from meshmoe.trainer.config.parallel import Searched
from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import flatten, parse, set_keys, to_plain, validate_key
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.planner.search.choice import PINS

_SEARCH = "parallel.search"
_ENCODER, _ENCODER_LAYERS = "model.vision", "model.vision.num_layers"
_MICRO_BATCH = "train.micro_batch_size"


def needs_provenance(values: dict[str, Any]) -> bool:
    """Return whether any step applies to these values, and so must know what the user set."""
    applies = inherit.loads_model, _lacks_encoder, _searches, defaults.may_apply
    return any(step(values) for step in applies)


def resolve_config(
    values: dict[str, Any],
    provenance: Provenance,
    *,
    will_run: bool,
    planning: bool,
    job_dir: str | None,
) -> RunConfig:
    """Fill in the open keys of the nested `values`, and validate the result.

    `will_run` is false for `--help`, `--cfg` and `plan`, which can do without weights or data.
    `job_dir` is the folder of a sweep's job, and takes the place of `run_dir`.
    """
    loads_model = inherit.loads_model(values)
    has_run_defaults = loads_model or job_dir is not None or defaults.may_apply(values)
    if loads_model:
        inherit.inherit_model(values, provenance, will_run=will_run, job_dir=job_dir)
    if _lacks_encoder(values) and _ENCODER_LAYERS in provenance.explicit_keys():
        # The other keys of the encoder that a preset or a loaded model has go with its layers.
        unset = flatten(to_plain(VisionConfig()), _ENCODER)
        set_keys(values, {key: one for key, one in unset if key not in provenance.command_line})
    if has_run_defaults:
        inherit.inherit_adapters(values, provenance.explicit_keys())
    if planning or _searches(values):
        _narrow_search(values, provenance, planning=planning)
    if not has_run_defaults:
        return parse(RunConfig, values)
    explicit = provenance.explicit_keys()
    return defaults.parse_with_defaults(values, explicit, will_run=will_run, job_dir=job_dir)


def _lacks_encoder(values: dict[str, Any]) -> bool:
    """Return whether the vision encoder has no layers, and yet has other settings."""
    flat, unset = dict(flatten(values)), flatten(to_plain(VisionConfig()), _ENCODER)
    return flat.get(_ENCODER_LAYERS) == 0 and any(flat.get(key) != one for key, one in unset)


def _searches(values: dict[str, Any]) -> bool:
    return bool(dict(flatten(values)).get(_SEARCH))


def _narrow_search(values: dict[str, Any], provenance: Provenance, *, planning: bool) -> None:
    """Remove from `parallel.search` each setting that the user has set, even to its default."""
    if not isinstance(values.get("parallel"), dict):  # validation will report this
        return
    on_command_line = _SEARCH in provenance.command_line
    searched = validate_key(_SEARCH, values["parallel"].get("search", []))
    if planning and not searched and not on_command_line:  # `plan` searches everything by default
        searched = get_args(Searched)
    explicit = provenance.explicit_keys()
    pinned = {name for name, pin in PINS.items() if any(is_within(key, [pin]) for key in explicit)}
    if on_command_line:
        _refuse_searching_pinned(searched, pinned, values)
    values["parallel"]["search"] = [name for name in searched if name not in pinned]


def _refuse_searching_pinned(
    searched: Sequence[str], pinned: set[Searched], values: dict[str, Any]
) -> None:
    keys = {name: PINS[name] for name in sorted(pinned)}
    if dict(flatten(values)).get(_MICRO_BATCH) is not None:
        keys["micro_batch"] = _MICRO_BATCH
    if conflicts := [name for name in keys if name in searched]:
        raise UserError(
            f"{_SEARCH} lists {listed(conflicts)}, but the command, a preset or a recipe sets "
            f"{listed(keys[name] for name in conflicts)}. Drop one of the two. parallel=auto opens "
            f"a preset's axes, and {_MICRO_BATCH}=null the micro-batch."
        )
