"""The options that determine a prepared corpus, and the error for a row that cannot be used."""

from dataclasses import dataclass
from typing import Literal

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet"]
Split = Literal["file", "paragraph", "line"]

# These override the settings of the tokenizer's image processor.
IMAGE_SIZES = "patch_size", "merge_size", "min_pixels", "max_pixels"


@dataclass(frozen=True)
class Options:
    """The command's flags. Their names and order are hashed into a corpus's `recipe`."""

    tokenizer: str
    field: str | None = None
    format: Format | None = None
    split: Split = "file"
    plain_quotes: bool = False
    end_token: str | None = None
    chat_template: str | None = None  # the template's source
    template_file: str | None = None  # its path, for messages
    shard_tokens: int = 100_000_000
    max_document_size: int = 16_000_000  # in characters
    skip_bad: bool = False
    image_field: str | None = None
    patch_size: int | None = None
    merge_size: int | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    part_size: int | None = None  # in bytes of input


class BadRow(Exception):
    """A row that `--skip-bad` can skip. The message completes a sentence after "FILE, line N"."""


def too_large(options: Options) -> BadRow:
    """Return the error for a row that exceeds `--max-document-size`."""
    size = options.max_document_size
    return BadRow(f"holds a document of more than {size:,} characters (--max-document-size)")
