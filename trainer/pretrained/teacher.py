"""Finds the model that `objective.teacher` names, checks it against the student, and opens it."""

from dataclasses import replace
from pathlib import Path

from meshmoe.models.config import ModelConfig
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.format import Pinned
from meshmoe.trainer.checkpoint.reading import Checkpoint, read_teacher
from meshmoe.trainer.config.job import TeacherModel
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.data.tokenizer import Tokenizer, open_tokenizer, tokenizer_files
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained import pinned, saved
from meshmoe.trainer.pretrained.added_tokens import ResizedSource
from meshmoe.trainer.pretrained.base import checkpoint_source
from meshmoe.trainer.pretrained.huggingface import HuggingFaceSource
from meshmoe.trainer.pretrained.pinned import Hasher
from meshmoe.trainer.pretrained.settings import pretrained_config
from meshmoe.trainer.pretrained.source import WeightSource
from meshmoe.trainer.stores import absolute, locate

_KEY = "objective.teacher"
_REMEDY = f"Restore it, give its path as {_KEY}, or choose another run_dir."


def _locate(config: RunConfig) -> Pinned:
    """Return the teacher's exact step or commit. A resumed run keeps the one it began with."""
    assert config.objective.teacher is not None
    given = pinned.unpinned(config.objective.teacher, None)
    steps = history.saved_steps(absolute(config.run_dir, "run_dir")) if config.run_dir else {}
    earlier = read_teacher(next(iter(steps.values()), None))
    if earlier is not None and Path(earlier.path).is_relative_to(given.path):
        if (place := locate(earlier.path)).is_absolute() and not place.exists():
            raise UserError(f"The teacher, {earlier.path}, is gone. {_REMEDY}")
        return earlier
    folder = locate(given.path)
    if history.is_checkpoint(folder) or history.saved_steps(folder):
        return replace(given, path=str(history.candidates(_KEY, folder)[0]))
    return replace(given, revision=hub.resolve_commit(_KEY, given.path, None))


def _describe(teacher: Pinned) -> tuple[ModelConfig, dict[str, bytes]]:
    """Return the teacher's config, as it is stored, and the files of its tokenizer."""
    try:
        if history.is_checkpoint(locate(teacher.path)):
            checkpoint = Checkpoint.open(locate(teacher.path))
            return saved.model_config(checkpoint), saved.saved_tokenizer_files(checkpoint)
        files = tokenizer_files(teacher.path, _KEY, teacher.revision)
        return pretrained_config(teacher.path, teacher.revision), files
    except UserError as error:
        raise UserError(f"{_KEY}: {str(error).removeprefix('model.path: ')}") from None


def resolve_teacher(config: RunConfig) -> TeacherModel | None:
    """Return the run's teacher, if it has one. `config` must have its vocabulary resolved."""
    if config.objective.teacher is None:
        return None
    located, student = _locate(config), config.model
    model, files = _describe(located)
    if model.has_custom_code:
        raise UserError(f"{_KEY}: {located.path} needs a custom class, which a teacher cannot.")
    assert model.vocab_size is not None and student.vocab_size is not None
    same_tokens = False
    if (name := config.data.tokenizer) and hub.TOKENIZER in files:
        ours = open_tokenizer(name, revision=student.revision_of(name))
        if not (same_tokens := Tokenizer(files, located.path, _KEY).extends(ours)):
            raise UserError(
                f"{_KEY}: {located.path} has another tokenizer than {name}, so its ids mean other "
                "tokens. Use a teacher with the student's vocabulary."
            )
    # With the same tokens, the teacher's further rows are only padding.
    if model.vocab_size < student.vocab_size or (
        model.vocab_size > student.vocab_size and not same_tokens
    ):
        raise UserError(
            f"{_KEY}: {located.path} has a vocabulary of {model.vocab_size:,}, and the student "
            f"one of {student.vocab_size:,}. Use a teacher with the student's vocabulary."
        )
    if not student.vision:
        model = model.without_vision()
    model = replace(
        model.without_mtp().without_source(),
        upcycle=False,
        vocab_size=student.vocab_size,
        make_vocab_size_divisible_by=student.make_vocab_size_divisible_by,
        pad_token_id=None,
    )
    return TeacherModel(model, located.path, located.revision)


def pin_teacher(teacher: TeacherModel, resumed: Checkpoint | None, hasher: Hasher) -> Pinned:
    """Checksum the teacher. It must be the one in the checkpoint that is `resumed`, if any."""
    assert teacher.path is not None
    earlier = read_teacher(resumed.folder if resumed else None)
    model = Pinned(teacher.path, teacher.revision, earlier.files if earlier else {})
    return pinned.pin(model, hasher, "The teacher", _REMEDY)


def teacher_source(teacher: TeacherModel, hasher: Hasher | None = None) -> WeightSource | None:
    """Return the teacher's weights, or None if they are random. `hasher` checks a LoRA base."""
    if teacher.path is None:
        return None
    source: WeightSource
    if history.is_checkpoint(locate(teacher.path)):
        checkpoint = Checkpoint.open(locate(teacher.path))
        source = checkpoint_source(checkpoint, hasher, option="--source, to export it first")
    else:
        stored = pretrained_config(teacher.path, teacher.revision)
        source = HuggingFaceSource(stored, compare_tied_head=False)
    assert teacher.model.vocab_size is not None
    return ResizedSource(source, teacher.model.vocab_size, added=range(0))
