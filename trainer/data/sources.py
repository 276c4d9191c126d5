"""Opens the paths that a config names, and sees to it that one tokenizer is behind them all."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainer.config.run import RunConfig
from trainer.data.files import read_stdlib, read_text, visible_files
from trainer.data.token_files import holds_tokens, open_token_files, token_files
from trainer.data.tokenizer import BYTES, open_tokenizer
from trainer.data.tokens import Part, Tokens
from trainer.errors import UserError

ONLY = ""  # the name of a source that is not in a mixture


@dataclass(frozen=True)
class Opened:
    sources: dict[str, Tokens]
    sets: dict[str, Tokens]
    tokenizer: str | None
    fingerprint: str | None  # the tokenizer's
    end_token: int | None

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
    of_ids = set(ready)
    revision_of = config.model.revision_of
    tokenizer, fingerprint = _one_tokenizer(
        data.tokenizer, revision_of(data.tokenizer), list(ready.values())
    )
    revision = revision_of(tokenizer)
    if tokenizer is None and not ready:
        tokenizer = BYTES
    # Text has no such token, and a prepared corpus needs none.
    raw_ids = any(not tokens.has_documents for tokens in ready.values())
    for key, path in paths.items():
        if key not in ready:
            ready[key] = _open_text(key, path, tokenizer, revision)
    if config.eval.sets:
        files = {key: _files(Path(path), key in of_ids) for key, path in paths.items() if path}
        for name in config.eval.sets:
            _require_held_out(f"eval.sets.{name}", files, keys.values())
    end_token = data.end_token
    if tokenizer not in (None, BYTES):
        assert tokenizer is not None
        fingerprint = fingerprint or open_tokenizer(tokenizer, revision=revision).fingerprint
        if data.mask_documents and end_token is None and raw_ids:
            end_token = open_tokenizer(tokenizer, revision=revision).end_token
    if data.end_token is not None and all(tokens.has_documents for tokens in ready.values()):
        raise UserError("data.end_token would do nothing: the data marks its own documents.")
    sets = {name: ready[f"eval.sets.{name}"] for name in config.eval.sets}
    sources = {name: ready[key] for name, key in keys.items()}
    return Opened(sources, sets, tokenizer, fingerprint, end_token)


def _files(path: Path, of_ids: bool) -> set[Path]:
    return {
        file.resolve() for file in (token_files(path) if of_ids else visible_files(path, set()))
    }


def _require_held_out(key: str, files: dict[str, set[Path]], sources: Iterable[str]) -> None:
    """A set that is a whole source is so by choice, and only gets a note."""
    for source in sources:
        theirs = files.get(source, set())
        if (both := files[key] & theirs) and files[key] != theirs:
            raise UserError(f"{key}: {min(both)} is in {source} too, and so not held out. Move it.")


def _one_tokenizer(
    wanted: str | None, revision: str | None, opened: list[Tokens]
) -> tuple[str | None, str | None]:
    """Its name, and its fingerprint if the data gives one."""
    # A chat corpus first: its copy of the tokenizer has the template that it was made with.
    made = [(one, one.maker) for one in sorted(opened, key=lambda t: not t.is_chat) if one.maker]
    if not made:
        return wanted, None
    first, its_maker = made[0]
    fingerprint = (open_tokenizer(wanted, revision=revision) if wanted else its_maker).fingerprint
    for tokens, maker in made:
        if maker.fingerprint != fingerprint:
            other = (
                f"the model's is {wanted}" if wanted else f"{first.source} with {its_maker.name}"
            )
            raise UserError(
                f"{tokens.source} was made with the tokenizer {maker.name}, and {other}. Their ids "
                f"differ. Prepare it again with --tokenizer {wanted or its_maker.name}."
            )
    return wanted if wanted and not first.is_chat else its_maker.kept_in, fingerprint


def _open_text(key: str, path: str | None, tokenizer: str | None, revision: str | None) -> Tokens:
    """Each file is a document."""
    source = "data=stdlib" if path is None else f"{key}: {path}"
    texts = read_stdlib() if path is None else read_text(key, Path(path))
    if tokenizer is None:
        raise UserError(f"{source} is text, but data.tokenizer is null. Set it, or give tokens.")
    if tokenizer != BYTES:
        try:
            texts = open_tokenizer(tokenizer, revision=revision).encode_files(texts)
        except UnicodeDecodeError:
            raise UserError(
                f"{source} is not UTF-8 text, as a tokenizer needs. Convert it."
            ) from None
    if len(texts) == 1:
        return Tokens(source, [Part(texts[0])])
    starts = np.cumsum([0, *map(len, texts[:-1])])
    return Tokens(source, [Part(np.concatenate(texts), starts)])
