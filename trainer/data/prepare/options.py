"""What decides the tokens of a prepared corpus."""

from dataclasses import dataclass
from typing import Literal

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet"]
Split = Literal["file", "paragraph", "line"]


@dataclass(frozen=True)
class Options:
    tokenizer: str
    field: str | None = None
    format: Format | None = None
    split: Split = "file"
    plain_quotes: bool = False
    end_token: str | None = None
    chat_template: str | None = None  # its text
    template_file: str | None = None  # for messages
    shard_tokens: int = 100_000_000
    max_document_size: int = 16_000_000  # characters
    skip_bad: bool = False


class BadRow(Exception):
    """Its text follows "FILE, line N". `--skip-bad` passes over such a row."""


def too_large(options: Options) -> BadRow:
    size = options.max_document_size
    return BadRow(f"holds a document of more than {size:,} characters (--max-document-size)")
