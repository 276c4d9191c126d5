"""`meshmoe prepare`: tokenise text or conversations into a corpus for `data=tokens`."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from meshmoe.launch.cpu import usable_cores
from meshmoe.trainer.arguments import Parser, at_least, local_path, path_string, size
from meshmoe.trainer.data.prepare.options import Format, Options, Split
from meshmoe.trainer.display import human, printable
from meshmoe.trainer.errors import UserError, listed

logger = logging.getLogger(__name__)

_MAX_TEMPLATE_BYTES = 1_000_000


def _parser() -> Parser:
    parser = Parser(prog="meshmoe prepare", description="Tokenises a corpus, for data=tokens.")
    add = parser.add_argument
    add("inputs", nargs="+", type=path_string, metavar="INPUT", help="files, folders or globs")
    add(
        "--tokenizer",
        type=path_string,
        required=True,
        metavar="NAME",
        help="a Hugging Face name, a folder or bytes",
    )
    add(
        "--out",
        type=local_path,
        metavar="DIR",
        help="a new folder, or an unfinished one to resume",
    )
    add("--field", metavar="NAME", help="holds the text; or PROMPT,COMPLETION")
    add("--format", choices=get_args(Format), help="default: by each file's name")
    add("--split", choices=get_args(Split), default="file", help="a text file's documents")
    add("--plain-quotes", action="store_true", help="in CSV and TSV, a quote is just text")
    add("--end-token", metavar="TEXT", help="ends each document; default: the tokenizer's")
    add("--chat-template", type=local_path, metavar="FILE", help="Jinja; default: the tokenizer's")
    add("--seq-length", type=at_least(1), metavar="N", help="report the packing at this length")
    add("--show", type=at_least(1), metavar="N", help="print the first N, with their labels marked")
    add("--skip-bad", action="store_true", help="count broken rows, and skip them")
    for flag, what in (("--max-document-size", "characters"), ("--shard-tokens", "tokens")):
        default = getattr(Options, flag[2:].replace("-", "_"))
        add(flag, type=size, default=default, metavar="N", help=f"default: {human(default)} {what}")
    add("--workers", type=at_least(1, 1024), metavar="N", help="default: one for each core")
    add = parser.add_argument_group(
        "images", "Sizes default to the tokenizer's processor's."
    ).add_argument
    add("--image-field", metavar="NAME", help="lists a row's images, or none; default: images")
    add("--add-image-tokens", action="store_true", help="and a template, to train from scratch")
    add("--patch-size", type=at_least(1, 1024), metavar="N", help="in pixels")
    add("--merge-size", type=at_least(1, 64), metavar="N", help="N x N patches make one token")
    add("--min-pixels", type=size, metavar="N", help="a smaller image is scaled up")
    add("--max-pixels", type=size, metavar="N", help="a larger image is scaled down")
    return parser


def main(argv: Sequence[str]) -> int:
    """Show sample documents, write the corpus, or both."""
    args = _parser().parse_intermixed_args(list(argv))
    if args.out is None and not args.show:
        raise UserError("Give --out DIR to write the corpus, or --show N to look at it first.")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # worker processes use the cores better

    from meshmoe.trainer.data.prepare import report
    from meshmoe.trainer.data.prepare.encode import Encoder
    from meshmoe.trainer.data.prepare.inputs import find_files, named_format
    from meshmoe.trainer.data.prepare.run import prepare

    options, out = _options(args), args.out and args.out.expanduser()
    files, not_data, held_out = find_files(args.inputs, out)
    _refuse_unused_flags(options, {options.format or named_format(file) for file in files})
    if not_data:
        logger.info("note     not read as data: %s", listed(not_data[:5]))
    if held_out:
        logger.info("note     not read, as they are named for evaluation: %s", listed(held_out[:5]))
    tokenizer = _tokenizer_files(options, args.add_image_tokens)
    encoder = Encoder(tokenizer, options, _processor_files(options.tokenizer))
    for sample in itertools.islice(report.samples(files, encoder), args.show or 0):
        encoding = sys.stdout.encoding  # the terminal may lack some characters
        print(printable(sample).encode(encoding, "replace").decode(encoding))
    if out is not None:
        manifest = prepare(files, encoder, out, args.workers or usable_cores())
        print(*report.summary(manifest, out, args.seq_length), sep="\n")
    return 0


def _tokenizer_files(options: Options, add_image_tokens: bool) -> dict[str, bytes]:
    """Return the tokenizer's files as the flags change them, for the corpus and so the export."""
    from meshmoe.trainer.data.processor import image_token, with_image_tokens
    from meshmoe.trainer.data.tokenizer import Tokenizer, tokenizer_files, with_chat_templates

    files = tokenizer_files(options.tokenizer, "--tokenizer")
    if add_image_tokens:
        tokenizer = Tokenizer(files, options.tokenizer, "--tokenizer")
        if image_token(tokenizer) in tokenizer.special_ids:
            raise UserError(f"--add-image-tokens would do nothing: {options.tokenizer} has them.")
        files = with_image_tokens(tokenizer)
    if options.chat_template is not None:
        files = with_chat_templates(files, {"default": options.chat_template})
    return files


def _processor_files(name: str) -> dict[str, bytes]:
    """Return the files of the image processor that lies beside a tokenizer, if there is one."""
    from meshmoe.trainer import hub
    from meshmoe.trainer.data.tokenizer import BYTES

    if name == BYTES:
        return {}
    folder = hub.local_folder("--tokenizer", name, None)
    return hub.read_files("--tokenizer", folder, hub.PROCESSOR_FILES)


def _refuse_unused_flags(options: Options, formats: set[Format | None]) -> None:
    """Refuse a flag that applies to no input. None is a format that only the content will show."""
    for flag, given, kind, used in (
        ("--field", options.field, "rows", formats - {"text"}),
        ("--split", options.split != "file", "text", formats & {"text", None}),
        ("--plain-quotes", options.plain_quotes, "CSV or TSV", formats & {"csv", "tsv"}),
    ):
        if given and not used:
            raise UserError(f"{flag} would do nothing: no input is {kind} by its name or --format.")


def _options(args: argparse.Namespace) -> Options:
    """Collect the options from the flags, and read the chat template's file."""
    args.template_file = args.chat_template and str(args.chat_template)
    options = {field.name: getattr(args, field.name) for field in dataclasses.fields(Options)}
    options["tokenizer"] = os.path.expanduser(args.tokenizer)  # noqa: PTH111 (it may be a hub name)
    if args.chat_template is not None:
        options["chat_template"] = _read_template(args.chat_template)
    return Options(**options)


def _read_template(path: Path) -> str:
    """Read a Jinja file, or the `chat_template` of a JSON file such as `tokenizer_config.json`."""
    from meshmoe.trainer.data.text_files import read_text

    if not path.is_file() or path.stat().st_size > _MAX_TEMPLATE_BYTES:
        raise UserError(f"--chat-template: {path} is not a file of up to 1 MB. Give a Jinja file.")
    try:
        template = b"".join(read_text("--chat-template", path)).decode()
    except UnicodeError:
        raise UserError(f"--chat-template: {path} is not UTF-8 text.") from None
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        template = json.loads(template)["chat_template"]
    if not isinstance(template, str):
        raise UserError(f"--chat-template: {path} holds no single template. Give a Jinja file.")
    return template
