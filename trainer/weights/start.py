"""Which source a run takes its first weights from, and the files that its checkpoints carry."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from models.build import skeleton
from models.config import ModelConfig
from trainer import hub
from trainer.checkpoint.format import ROUTER_BIAS
from trainer.checkpoint.reading import Checkpoint
from trainer.config.optimizer import OptimizerConfig
from trainer.config.run import RunConfig
from trainer.data.tokenizer import BYTES, tokenizer_files
from trainer.errors import UserError, listed
from trainer.patterns import summarise
from trainer.weights.pretrained import KEY, Pretrained
from trainer.weights.source import Saved, Source, shapes_of
from trainer.weights.upcycle import Upcycled, dense_form, upcycling_notes


@dataclass(frozen=True)
class FirstWeights:
    source: Source | None = None  # None: random, or a checkpoint's as they are
    files: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def is_dense(checkpoint: Checkpoint) -> bool:
    return not checkpoint.state.config["model"]["moe"]["num_experts"]


def first_weights(
    config: RunConfig, checkpoint: Checkpoint | None = None, *, compare_tied_head: bool = False
) -> FirstWeights:
    """`checkpoint` is the one that the run starts from, which beats `model.path`."""
    model, notes = config.model, list[str]()
    source: Source | None = None
    files = dict(checkpoint.files) if checkpoint else {}
    if checkpoint is not None and model.upcycle and is_dense(checkpoint):
        source = Upcycled(Saved(checkpoint), model, config.seed)
    elif checkpoint is None and model.path is not None:
        stored = dense_form(model) if model.upcycle else model
        pretrained = Pretrained(stored, compare_tied_head=compare_tied_head)
        source = Upcycled(pretrained, model, config.seed) if model.upcycle else pretrained
        files, notes = pretrained.files_to_keep(), list(pretrained.notes)
        if config.optimizer.lr == OptimizerConfig.lr and config.optimizer.kind != "sgd":
            notes.append("the default optimizer.lr is for training from scratch: try 2e-5")
        if config.data.tokenizer == BYTES:
            notes.append(
                "text is read as bytes, and not with a tokenizer of the pretrained model's"
            )
    if source is not None:
        notes += [*(upcycling_notes(model) if model.upcycle else ()), *_own_tensors(model, source)]
    if (name := config.data.tokenizer) is not None:
        files = {
            file: content for file, content in files.items() if file not in hub.TOKENIZER_FILES
        }
        files |= {} if name == BYTES else tokenizer_files(name, revision=model.revision_of(name))
    return FirstWeights(source, files, notes)


def _own_tensors(model: ModelConfig, source: Source) -> Iterator[str]:
    """What a user's classes have added to our model, or left out of it."""
    if not model.has_own_code:
        return
    wanted = shapes_of(skeleton(model))
    if unfit := [name for name, shape in source.shapes.items() if wanted.get(name) != shape]:
        target = model._target_ or model.moe.router._target_
        raise UserError(f"{KEY}: {target} has no place for {listed(summarise(unfit)[:3])}.")
    if new := [n for n in wanted if n not in source.shapes and not n.endswith(ROUTER_BIAS)]:
        yield f"these are not in the loaded weights, and start anew: {listed(summarise(new))}"
