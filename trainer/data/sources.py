"""Opens the paths that a config names, and sees to it that one tokenizer is behind them all."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.data.files import stdlib_files, text_files
from meshmoe.trainer.data.splits import training_files
from meshmoe.trainer.data.text import Text
from meshmoe.trainer.data.token_files import holds_tokens, open_token_files, token_files
from meshmoe.trainer.data.tokenizer import BYTES, chat_templates, open_tokenizer, tokenizer_files
from meshmoe.trainer.data.tokens import Maker, Tokens
from meshmoe.trainer.errors import IdleKey, UserError

ONLY = ""  # the name of a source that is not in a mixture


@dataclass(frozen=True)
class Opened:
    sources: dict[str, Tokens]
    sets: dict[str, Tokens]
    tokenizer: str | None
    fingerprint: str | None  # the tokenizer's
    end_token: int | None
    passed_over: list[Path]  # in a training folder, and named for evaluation

    def end_token_of(self, tokens: Tokens) -> int | None:
        return None if tokens.has_documents else self.end_token

    def has_borders(self, tokens: Tokens) -> bool:
        return tokens.has_documents or self.end_token is not None


def open_sources(config: RunConfig) -> Opened:
    data = config.data
    keys = {name: f"data.sources.{name}.path" for name in data.sources} or {ONLY: "data.path"}
    paths = {keys[name]: source.path for name, source in data.sources.items()}
    paths = paths or {"data.path": data.path}
    paths |= {f"eval.sets.{name}": path for name, path in config.eval.sets.items()}
    ready = {
        key: open_token_files(key, Path(path), for_training=key in keys.values())
        for key, path in paths.items()
        if path and (data.kind == "tokens" if key == "data.path" else holds_tokens(Path(path)))
    }
    revision_of = config.model.revision_of
    tokenizer, fingerprint = _one_tokenizer(
        data.tokenizer, revision_of(data.tokenizer), list(ready.values())
    )
    revision = revision_of(tokenizer)
    if tokenizer is None and not ready:
        tokenizer = BYTES
    # Text has no such token, and a prepared corpus needs none.
    raw_ids = any(not tokens.has_documents for tokens in ready.values())
    files = {key: token_files(Path(path)) for key, path in paths.items() if path and key in ready}
    passed_over: list[Path] = []
    for key, path in paths.items():
        if key not in ready:
            files[key] = stdlib_files() if path is None else text_files(key, Path(path))
            if path is not None and key in keys.values() and Path(path).is_dir():
                files[key], apart = training_files(key, files[key], Path(path))
                passed_over += apart
            ready[key] = _open_text(key, path, files[key], tokenizer, revision)
    if config.eval.sets:
        resolved = {key: {file.resolve() for file in own} for key, own in files.items()}
        for name in config.eval.sets:
            _require_held_out(f"eval.sets.{name}", resolved, keys.values())
    _require_one_template(ready[key] for key in keys.values())
    end_token = data.end_token
    if tokenizer not in (None, BYTES):
        assert tokenizer is not None
        fingerprint = fingerprint or open_tokenizer(tokenizer, revision=revision).fingerprint
        if data.mask_documents and end_token is None and raw_ids:
            end_token = open_tokenizer(tokenizer, revision=revision).end_token
    if data.end_token is not None and all(tokens.has_documents for tokens in ready.values()):
        idle = "data.end_token would do nothing: the data marks its own documents."
        raise IdleKey(idle, "data.end_token")
    sets = {name: ready[f"eval.sets.{name}"] for name in config.eval.sets}
    sources = {name: ready[key] for name, key in keys.items()}
    return Opened(sources, sets, tokenizer, fingerprint, end_token, passed_over)


def _require_held_out(key: str, files: dict[str, set[Path]], sources: Iterable[str]) -> None:
    """A set that is a whole source is so by choice: it measures the training loss."""
    for source in sources:
        theirs = files.get(source, set())
        if (both := files[key] & theirs) and files[key] != theirs:
            raise UserError(f"{key}: {min(both)} is in {source} too, and so not held out. Move it.")


def _one_tokenizer(
    wanted: str | None, revision: str | None, opened: list[Tokens]
) -> tuple[str | None, str | None]:
    """Return the name of the run's tokenizer, and its fingerprint if the data gives one.

    If one source's tokenizer extends the others with added tokens, the run uses that one.
    """
    # A chat corpus first: its copy of the tokenizer has the template that it was made with.
    made = [(one, one.maker) for one in sorted(opened, key=lambda t: not t.is_chat) if one.maker]
    if not made:
        return wanted, None
    first, largest = made[0] if made[0][0].is_chat else max(made, key=lambda p: p[1].vocabulary)
    name, fingerprint = largest.kept_in, largest.fingerprint
    if wanted:
        theirs = open_tokenizer(wanted, revision=revision)
        same = theirs.fingerprint == fingerprint
        if not first.is_chat and (same or theirs.extends(open_tokenizer(name))):
            name, fingerprint = wanted, theirs.fingerprint
        elif not (same or open_tokenizer(name).extends(theirs)):
            raise _other_ids(first, largest, f"the model's is {wanted}", wanted)
    for tokens, maker in made:
        if maker.fingerprint not in (fingerprint, largest.fingerprint):
            if open_tokenizer(largest.kept_in).extends(open_tokenizer(maker.kept_in)):
                continue
            raise _other_ids(tokens, maker, f"{first.source} with {largest.name}", largest.name)
    return name, fingerprint


def _other_ids(tokens: Tokens, maker: Maker, other: str, wanted: str) -> UserError:
    return UserError(
        f"{tokens.source} was made with the tokenizer {maker.name}, and {other}. Their ids "
        f"differ. Prepare it again with --tokenizer {wanted}."
    )


def _require_one_template(sources: Iterable[Tokens]) -> None:
    """An export holds one chat template, so the model must learn no other."""
    chats = [(one.source, one.maker.kept_in) for one in sources if one.is_chat and one.maker]
    for (one, its_folder), (other, theirs) in itertools.pairwise(chats):
        if chat_templates(tokenizer_files(its_folder)) != chat_templates(tokenizer_files(theirs)):
            raise UserError(
                f"{one} and {other} were made with different chat templates, and a model has one. "
                "Prepare them with the same."
            )


def _open_text(
    key: str, path: str | None, files: list[Path], tokenizer: str | None, revision: str | None
) -> Tokens:
    source = "data=stdlib" if path is None else f"{key}: {path}"
    if tokenizer is None:
        raise UserError(f"{source} is text, but data.tokenizer is null. Set it, or give tokens.")
    encoder = None if tokenizer == BYTES else open_tokenizer(tokenizer, revision=revision)
    tokens = Tokens(source, [Text(key, files, encoder, ended=len(files) > 1).open()], text=True)
    if not len(tokens):
        raise UserError(f"{source} is empty. Point it at some text.")
    return tokens
