"""Which source a run takes its first weights from, and the files that its checkpoints carry."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from meshmoe.models.build import skeleton
from meshmoe.models.config import ModelConfig
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.format import ROUTER_BIAS
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.config.patterns import summarise
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.data.tokenizer import BYTES, tokenizer_files
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.pretrained.grow import Grown, added_tokens, before_growth
from meshmoe.trainer.pretrained.huggingface import KEY, Pretrained
from meshmoe.trainer.pretrained.source import Saved, Source, shapes_of
from meshmoe.trainer.pretrained.upcycle import Upcycled, dense_form, upcycling_notes


@dataclass(frozen=True)
class FirstWeights:
    source: Source | None = None  # None: random, or a checkpoint's as they are
    files: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def is_dense(checkpoint: Checkpoint) -> bool:
    return not checkpoint.state.config["model"]["moe"]["num_experts"]


def first_weights(
    config: RunConfig,
    checkpoint: Checkpoint | None = None,
    *,
    resumes: bool = False,
    compare_tied_head: bool = False,
) -> FirstWeights:
    """`checkpoint` is the one that the run starts from, which beats `model.path`.

    A run that `resumes` it takes all of its state as it is.
    """
    model, notes = config.model, list[str]()
    files = dict(checkpoint.files) if checkpoint else {}
    old_tokenizer = files
    if (name := config.data.tokenizer) is not None:
        files = {file: one for file, one in files.items() if file not in hub.TOKENIZER_FILES}
        files |= {} if name == BYTES else tokenizer_files(name, revision=model.revision_of(name))
    if checkpoint is not None and resumes:
        return FirstWeights(None, files, notes)
    source: Source
    if checkpoint is not None:
        source, upcycles = Saved(checkpoint), model.upcycle and is_dense(checkpoint)
    elif model.path is not None:
        source = pretrained = _pretrained(model, compare_tied_head)
        upcycles, notes = model.upcycle, pretrained.notes
        files |= pretrained.files_to_keep()
        old_tokenizer = tokenizer_files(model.path, KEY, model.revision)
        if name == BYTES:
            notes.append("text is read as bytes, and not with a tokenizer of the model's")
    else:
        return FirstWeights(None, files, notes)
    assert model.vocab_size is not None
    grown = Grown(source, model.vocab_size, added_tokens(old_tokenizer, files))
    if grown.new_rows:
        source = grown
        notes.append(f"{grown.new_rows:,} new tokens start at the mean of the others' rows")
    if upcycles:
        source = Upcycled(source, model, config.seed)
        notes += upcycling_notes(model)
    if isinstance(source, Saved):
        return FirstWeights(None, files, notes)
    return FirstWeights(source, files, [*notes, *_own_tensors(model, source)])


def _pretrained(model: ModelConfig, compare_tied_head: bool) -> Pretrained:
    assert model.path is not None
    config = hub.read_json(KEY, hub.small_files(KEY, model.path, model.revision) / hub.CONFIG)
    stored = before_growth(dense_form(model) if model.upcycle else model, config["vocab_size"])
    return Pretrained(stored, compare_tied_head=compare_tied_head)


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
