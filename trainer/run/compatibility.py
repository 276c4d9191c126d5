"""Refuses a config that does not fit the checkpoint from which its run would start."""

import shlex
from dataclasses import replace
from typing import Literal

from meshmoe.models.build import meta_model
from meshmoe.trainer.checkpoint.changes import ConfigDiff
from meshmoe.trainer.checkpoint.format import ROUTER_BIAS, RunState
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained.added_tokens import with_stored_vocabulary
from meshmoe.trainer.pretrained.initial import is_dense
from meshmoe.trainer.pretrained.saved import model_config
from meshmoe.trainer.pretrained.source import saved_shapes
from meshmoe.trainer.pretrained.upcycle import dense_config

Origin = Literal["run_dir", "checkpoint.resume_from", "checkpoint.init_from"]


def require_same_run(job: Job, differences: list[str]) -> None:
    """Refuse to resume in `run_dir` if there are any differences."""
    if not differences:
        return
    folder = job.config.run_dir
    (problem,) = with_heading(f"{folder} holds a run with other settings", differences)
    overrides = f"checkpoint.resume_from={shlex.quote(str(folder))}"
    if job.config.checkpoint.init_from:
        overrides = f"checkpoint.init_from=null {overrides}"
    raise UserError(
        f"{problem}\nGo back to what it had, or choose another run_dir. To branch from this "
        f"run there, add {overrides}"
    )


def require_same_pretrained_model(checkpoint: Checkpoint, diff: ConfigDiff) -> None:
    """Refuse a branch that names another `model.path`, which it would ignore."""
    if lines := diff.under("model.path", "model.revision"):
        raise UserError(
            f"checkpoint.resume_from continues with the weights of {checkpoint.folder}, and would "
            f"not load another model's ({lines[0]}). Drop one of the two."
        )


def require_same_tokenizer(corpus: Corpus, checkpoint: Checkpoint) -> None:
    """Refuse data whose token ids are not those that the checkpoint was trained on."""
    saved, fingerprint = checkpoint.state.tokenizer, corpus.tokenizer_fingerprint
    if fingerprint is not None and saved.get("fingerprint") not in (None, fingerprint):
        raise UserError(
            f"{checkpoint.folder} was trained with the tokenizer {saved['name']}, and this data "
            f"is made with {corpus.tokenizer}, whose ids differ. Use data made with the first."
        )


def require_same_adapters(
    job: Job, origin: Origin, checkpoint: Checkpoint, diff: ConfigDiff
) -> None:
    """Refuse other adapters than the checkpoint's. Only `init_from` may add or merge them."""
    lora = job.config.lora
    if origin == "checkpoint.init_from" and not (lora and checkpoint.has_adapters):
        return
    changes = diff.under("lora.apply_modules", "lora.rank", "lora.alpha")
    if origin == "checkpoint.init_from" and job.config.model.upcycle:
        changes += diff.under("model.upcycle")
    if origin == "run_dir":
        require_same_run(job, changes)
    if changes:
        (problem,) = with_heading(f"The adapters differ from those of {checkpoint.folder}", changes)
        remedy = "start from its weights with checkpoint.init_from"
        if origin == "checkpoint.init_from":
            remedy = "export it, and adapt the export"
        raise UserError(f"{problem}\nGo back to the values on the left, or {remedy}.")


def require_same_shape(job: Job, origin: Origin, checkpoint: Checkpoint, diff: ConfigDiff) -> None:
    """Refuse a model whose tensors are not the checkpoint's."""
    model = job.config.model
    if origin == "checkpoint.init_from":  # may upcycle, add tokens, add or drop MTP or an encoder
        model = replace(model, mtp=model_config(checkpoint).mtp)
        if not (model.vision and model_config(checkpoint).vision):
            model = replace(model, vision=model_config(checkpoint).vision)
        if model.upcycle and is_dense(checkpoint):
            model = dense_config(model)
        model = with_stored_vocabulary(model, checkpoint.state.config["model"]["vocab_size"])
    stored = checkpoint.shapes()
    if checkpoint.has_adapters:
        stored = saved_shapes(meta_model(model_config(checkpoint)))
    needed, saved = (
        {name: shape for name, shape in shapes.items() if not name.endswith(ROUTER_BIAS)}
        for shapes in (saved_shapes(meta_model(model)), stored)
    )
    if needed == saved:
        return

    if origin == "run_dir":
        remedy = "choose another run_dir"
    elif origin == "checkpoint.init_from" and model.moe_layers and is_dense(checkpoint):
        remedy = "add model.upcycle=true to give a dense model experts"
    else:
        remedy = f"change {origin}"
    heading = f"The model's shape differs from that of {checkpoint.folder}"
    (problem,) = with_heading(heading, diff.in_model_shape()) or [f"{heading}."]
    raise UserError(f"{problem}\nGo back to the values on the left, or {remedy}.")


def require_skips_in_future(job: Job, state: RunState, diff: ConfigDiff) -> None:
    """Refuse new `data.skip_steps` that the run has already passed."""
    applied = {first for first, _ in diff.saved["data.skip_steps"]}
    for first, last in job.config.data.skip_steps:
        if first <= state.step and first not in applied:
            raise UserError(
                f"data.skip_steps: steps {first} to {min(last, state.step)} are learnt already. To "
                "skip them, branch from an earlier checkpoint with checkpoint.resume_from."
            )


def with_heading(heading: str, lines: list[str]) -> list[str]:
    """Return one message with the lines indented under a heading, or none if there are no lines."""
    return ["\n  ".join([f"{heading}:", *lines])] if lines else []
