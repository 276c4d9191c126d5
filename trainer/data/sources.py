"""Opens every data path in a config as `Tokens`, and makes sure that they use one tokenizer.

Token files are opened first, because a prepared corpus brings its tokenizer. Text is then tokenised
with that one. Paths are held by their config key, such as `eval.sets.val`, which errors name.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from meshmoe.trainer.config.data import DataConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.data.block_cache import BlockCache
from meshmoe.trainer.data.remote import DataPath, RemotePath, data_path
from meshmoe.trainer.data.splits import training_files
from meshmoe.trainer.data.text import Text
from meshmoe.trainer.data.text_files import reading, stdlib_files, text_files
from meshmoe.trainer.data.token_files import holds_tokens, open_token_files, token_files
from meshmoe.trainer.data.tokenizer import BYTES, chat_templates, open_tokenizer, tokenizer_files
from meshmoe.trainer.data.tokens import PreparedInfo, Tokens
from meshmoe.trainer.errors import NoEffectError, UserError

SINGLE_SOURCE = ""  # the name of the source in a run that has no mixture


@dataclass(frozen=True)
class OpenedSources:
    """A run's data as tokens, before it is split into samples."""

    sources: dict[str, Tokens]  # for training, by name
    sets: dict[str, Tokens]  # `eval.sets`, by name
    tokenizer: str | None  # a value for data.tokenizer
    tokenizer_fingerprint: str | None
    end_token: int | None  # ends a document, in files that store no boundaries
    skipped_files: list[DataPath]  # in a training folder, but named as an evaluation split


def open_sources(config: RunConfig) -> OpenedSources:
    """Open the training sources and the evaluation sets, and check that they fit together."""
    data = config.data
    paths: dict[str, str | None]  # None: data=stdlib
    if data.sources:
        train_keys = {name: f"data.sources.{name}.path" for name in data.sources}
        paths = {train_keys[name]: source.path for name, source in data.sources.items()}
    else:
        train_keys, paths = {SINGLE_SOURCE: "data.path"}, {"data.path": data.path}
    eval_keys = {name: f"eval.sets.{name}" for name in config.eval.sets}
    paths |= {eval_keys[name]: path for name, path in config.eval.sets.items()}

    located = _locate(data, paths)
    opened: dict[str, Tokens] = {}
    files: dict[str, Sequence[DataPath]] = {}
    for key, place in located.items():
        with reading(key):
            if data.kind == "tokens" if key == "data.path" else holds_tokens(place):
                opened[key] = open_token_files(key, place, for_training=key in train_keys.values())
                files[key] = token_files(place)
    # Only such files can use the tokenizer's end token: it is never added to text.
    has_flat_files = any(not tokens.has_documents for tokens in opened.values())
    tokenizer, fingerprint = _choose_tokenizer(
        data.tokenizer, config.model.revision_of(data.tokenizer), list(opened.values())
    )
    revision = config.model.revision_of(tokenizer)
    if tokenizer is None and not opened:
        tokenizer = BYTES

    skipped_files: list[DataPath] = []
    for key, path in paths.items():
        if key in opened:
            continue
        with reading(key):
            files[key] = text_files(key, located[key]) if key in located else stdlib_files()
        if key in located and key in train_keys.values() and located[key].is_dir():
            files[key], skipped = training_files(key, files[key], located[key])
            skipped_files += skipped
        opened[key] = _open_text(key, path, files[key], tokenizer, revision)

    for key in eval_keys.values():
        _require_held_out(key, files, train_keys.values())
    _require_one_template(opened[key] for key in train_keys.values())
    end_token = data.end_token
    if tokenizer is not None and tokenizer != BYTES:
        fingerprint = fingerprint or open_tokenizer(tokenizer, revision=revision).fingerprint
        if data.mask_documents and end_token is None and has_flat_files:
            end_token = open_tokenizer(tokenizer, revision=revision).end_token
    if data.end_token is not None and all(tokens.has_documents for tokens in opened.values()):
        message = "data.end_token would do nothing: the data marks its own documents."
        raise NoEffectError(message, "data.end_token")
    sources = {name: opened[key] for name, key in train_keys.items()}
    sets = {name: opened[key] for name, key in eval_keys.items()}
    return OpenedSources(sources, sets, tokenizer, fingerprint, end_token, skipped_files)


def _locate(data: DataConfig, paths: dict[str, str | None]) -> dict[str, DataPath]:
    """Return the paths that are set. Those that are URLs share one cache."""
    cache = BlockCache(data.cache_bytes)
    located = {key: data_path(key, path, cache) for key, path in paths.items() if path}
    has_urls = any(isinstance(path, RemotePath) for path in located.values())
    if not has_urls and data.cache_bytes != DataConfig.cache_bytes:
        message = "data.cache_bytes would do nothing: none of the data is a URL."
        raise NoEffectError(message, "data.cache_bytes")
    return located


def _open_text(
    key: str,
    path: str | None,
    files: Sequence[DataPath],
    tokenizer: str | None,
    revision: str | None,
) -> Tokens:
    source = "data=stdlib" if path is None else f"{key}: {path}"
    if tokenizer is None:
        raise UserError(f"{source} is text, but data.tokenizer is null. Set it, or give tokens.")
    encoder = None if tokenizer == BYTES else open_tokenizer(tokenizer, revision=revision)
    text = Text(key, files, encoder, final_newline=len(files) > 1)
    tokens = Tokens(source, [text.open()], is_text=True)
    if not len(tokens):
        raise UserError(f"{source} is empty. Point it at some text.")
    return tokens


def _choose_tokenizer(
    requested: str | None, revision: str | None, opened: list[Tokens]
) -> tuple[str | None, str | None]:
    """Return the name of the run's tokenizer, and its fingerprint if the data records one.

    If one tokenizer extends the others with added tokens, the run uses that one.
    """
    chats_first = sorted(opened, key=lambda tokens: not tokens.is_chat)
    corpora = [(tokens, tokens.prepared) for tokens in chats_first if tokens.prepared]
    if not corpora:
        return requested, None
    # A chat corpus wins, because its copy of the tokenizer has the template that it was made with.
    main, main_info = corpora[0]
    if not main.is_chat:
        main, main_info = max(corpora, key=lambda pair: pair[1].vocab_size)
    name, fingerprint = main_info.tokenizer_path, main_info.tokenizer_fingerprint
    if requested:
        configured = open_tokenizer(requested, revision=revision)
        same = configured.fingerprint == fingerprint
        if not main.is_chat and (same or configured.extends(open_tokenizer(name))):
            name, fingerprint = requested, configured.fingerprint
        elif not (same or open_tokenizer(name).extends(configured)):
            raise _mismatch(main, main_info, f"the model's is {requested}", requested)
    for tokens, info in corpora:
        if info.tokenizer_fingerprint in (fingerprint, main_info.tokenizer_fingerprint):
            continue
        main_tokenizer = open_tokenizer(main_info.tokenizer_path)
        if not main_tokenizer.extends(open_tokenizer(info.tokenizer_path)):
            wanted = main_info.tokenizer_name
            raise _mismatch(tokens, info, f"{main.source} with {wanted}", wanted)
    return name, fingerprint


def _mismatch(tokens: Tokens, info: PreparedInfo, other: str, wanted: str) -> UserError:
    return UserError(
        f"{tokens.source} was made with the tokenizer {info.tokenizer_name}, and {other}. Their "
        f"ids differ. Prepare it again with --tokenizer {wanted}."
    )


def _require_held_out(
    key: str, files: dict[str, Sequence[DataPath]], train_keys: Iterable[str]
) -> None:
    """Refuse an evaluation set that overlaps a training source.

    A set that is exactly a source is allowed, as a deliberate measure of the training loss.
    """
    evaluated = {file.resolve() for file in files[key]}
    for train_key in train_keys:
        trained = {file.resolve() for file in files[train_key]}
        if evaluated & trained and evaluated != trained:
            example = min(evaluated & trained)
            raise UserError(
                f"{key}: {example} is in {train_key} too, and so not held out. Move it."
            )


def _require_one_template(sources: Iterable[Tokens]) -> None:
    """Refuse chat corpora with different templates, because an export can hold only one."""
    chats = [
        (tokens.source, tokens.prepared.tokenizer_path)
        for tokens in sources
        if tokens.is_chat and tokens.prepared
    ]
    for (source, folder), (other, other_folder) in itertools.pairwise(chats):
        if chat_templates(tokenizer_files(folder)) != chat_templates(tokenizer_files(other_folder)):
            raise UserError(
                f"{source} and {other} were made with different chat templates, and a model has "
                "one. Prepare them with the same."
            )
