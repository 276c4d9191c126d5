"""Finds the data of a Hugging Face dataset's configuration and split, at one commit.

`datasets` reads the dataset's card and resolves its files. Plain Parquet and JSON files are then
read as any `hf://` input, so that they can be sliced and a bad row can be skipped. Any other
dataset is streamed by `datasets`, shard by shard. No data file is stored on disk.
"""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from meshmoe.trainer.data.prepare.inputs import InputFile, named_format, reading
from meshmoe.trainer.data.prepare.slices import Slice
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.stores import locate, requesting

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PLAIN_FORMATS = {"Parquet": {"parquet"}, "Json": {"json", "jsonl"}}  # by the builder's class
_ROW_CHANGING_SETTINGS = "columns", "filters", "field", "encoding_errors"  # that a card may have
_MAX_LISTED, _MAX_MESSAGE_LENGTH = 12, 300


@dataclass(frozen=True)
class DatasetRecord:
    """A dataset as the flags name it, and once it is resolved, as the manifest records it."""

    name: str
    config: str | None
    split: str
    revision: str
    commit: str | None = None


def open_dataset(
    wanted: DatasetRecord, pinned: DatasetRecord | None
) -> tuple[DatasetRecord, list[InputFile]]:
    """Return the resolved dataset and its inputs.

    `pinned` is what an earlier command recorded. Its commit stands for the same revision.
    """
    name, commit = wanted.name, None
    if not _NAME.fullmatch(name):
        raise UserError(f"--dataset takes the hub's OWNER/NAME, not '{name}'. Give files as INPUT.")
    try:
        import datasets
    except ImportError:
        raise UserError(
            "--dataset needs a package that is not installed. Install meshmoe with its [datasets] "
            "extra."
        ) from None
    from huggingface_hub import HfApi

    datasets.disable_progress_bars()
    if pinned and (pinned.name, pinned.revision) == (name, wanted.revision):
        commit = pinned.commit
    with _explained_errors(wanted):
        commit = commit or HfApi().dataset_info(name, revision=wanted.revision).sha
        # The prefix keeps a local folder of the same name from being read.
        builder = datasets.load_dataset_builder(
            f"hf://datasets/{name}", wanted.config, revision=commit
        )
    record = replace(wanted, config=builder.config.name, commit=commit)
    splits = {str(split): urls for split, urls in builder.config.data_files.items()}
    if wanted.split not in splits:
        raise UserError(f"--split: {name} has no '{wanted.split}', only {listed(splits)}.")

    root: Any = locate(f"hf://datasets/{name}@{commit}", "--dataset")
    files = _with_sizes(root, splits[wanted.split], record)
    if _has_plain_files(builder, files):
        return record, files
    with _explained_errors(wanted):
        stream = _Stream(builder.as_streaming_dataset(wanted.split), record)
    size = sum(file.size for file in files)
    return record, [InputFile(root / wanted.split, size, str(commit), stream)]


def _with_sizes(root: Any, urls: list[str], record: DatasetRecord) -> list[InputFile]:
    """Return the data files, with their sizes from one listing."""
    if not urls or not all(url.startswith(f"hf://{root.path}/") for url in urls):
        raise UserError(
            f"--dataset: the split '{record.split}' of {record.name} has no files, or has some "
            "outside its repository, which a commit does not pin. Give such files as INPUT."
        )
    names = [url.removeprefix("hf://") for url in urls]
    with reading(root), requesting(root):
        found = root.fs.find(posixpath.commonpath(map(posixpath.dirname, names)), detail=True)
    version = str(record.commit)
    return [InputFile(root.with_segments(name), found[name]["size"], version) for name in names]


def _has_plain_files(builder: Any, files: list[InputFile]) -> bool:
    """Return whether our readers find the rows in these files that `datasets` would."""
    config = builder.config
    kind = type(config).__name__.removesuffix("Config")
    return (
        all(named_format(file.path) in _PLAIN_FORMATS.get(kind, ()) for file in files)
        and not any(getattr(config, key, None) is not None for key in _ROW_CHANGING_SETTINGS)
        and getattr(config, "encoding", "utf-8") == "utf-8"
        and not (kind == "Parquet" and any(_json_features(builder.info.features)))
    )


def _json_features(feature: Any) -> Iterator[Any]:
    """Yield the nested features whose values are stored as JSON text."""
    import datasets

    if isinstance(feature, datasets.Json):
        yield feature
    elif isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            yield from _json_features(inner)
    elif hasattr(feature, "feature"):
        yield from _json_features(feature.feature)


class _Stream:
    """An `IterableDataset` whose images stay as their files, and whose JSON is parsed."""

    def __init__(self, dataset: Any, record: DatasetRecord) -> None:
        import datasets

        self._record, self._features = record, None
        if dataset.features:
            dataset = dataset.decode(False)
            features = dataset.features.copy()
            for feature in _json_features(features):
                feature.decode = True
            self._features = datasets.Features(features)
        self._dataset = dataset
        self.num_shards: int = dataset.num_shards

    def rows(self, portion: Slice) -> Iterator[dict[str, Any]]:
        """Yield the rows of a slice: some consecutive shards."""
        with _explained_errors(self._record):
            for row in self._dataset.shard(portion.total, portion.number, contiguous=True):
                yield self._features.decode_example(row) if self._features else row


@contextlib.contextmanager
def _explained_errors(dataset: DatasetRecord) -> Iterator[None]:
    """Turn what the hub and `datasets` raise into a `UserError`."""
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # each format's library has exceptions of its own
        log_in = "`hf auth login`, or HF_TOKEN, gives meshmoe your access."
        text = re.sub(r"(://[^\s?]*)\?\S+", r"\1", str(error))  # a redirect's query is signed
        causes = error, error.__cause__
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            why = f"is gated. Accept its terms on its page on the hub.\n{log_in}"
        elif any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes):
            why = f"has no branch, tag or commit '{dataset.revision}'. Check --revision."
        elif isinstance(error, errors.RepositoryNotFoundError):
            why = f"is not on the hub, or it is private.\n{log_in}"
        elif match := re.search(r"(?:available configs|not found\. Available): \[(.*)\]", text):
            names = re.findall(r"'([^']*)'", match[1])
            more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
            why = f"needs --config, with one of: {listed(names[:_MAX_LISTED])}{more}."
        else:
            cause = " ".join(text.split())[:_MAX_MESSAGE_LENGTH].rstrip(".")
            why = f"cannot be read: {cause or type(error).__name__}."
        raise UserError(f"--dataset: {dataset.name} {why}") from None
