"""`meshmoe prepare`: tokenise text or conversations into a corpus for `data=tokens`."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from meshmoe.launch.cpu import usable_cores
from meshmoe.trainer.arguments import Parser, at_least, local_path, path_or_url, size
from meshmoe.trainer.data.prepare.options import Format, Options, Split
from meshmoe.trainer.display import human, printable
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.files import writing_to
from meshmoe.trainer.stores import locate, require_readable

if TYPE_CHECKING:
    from meshmoe.trainer.config.slurm import SlurmConfig
    from meshmoe.trainer.data.prepare.folder import Folder
    from meshmoe.trainer.data.prepare.recipe import Recipe

logger = logging.getLogger(__name__)

_MAX_TEMPLATE_BYTES = 1_000_000
_OVERRIDE = re.compile(r"\+*hydra[./][^=]*=")
_CORES_OF_A_TASK = 8
_SIGNAL_DELAY = "hydra.launcher.signal_delay_s=45"  # a task saves nothing before it requeues itself


def _parser() -> Parser:
    parser = Parser(prog="meshmoe prepare", description="Tokenises a corpus, for data=tokens.")
    add = parser.add_argument
    add("inputs", nargs="*", type=path_or_url, metavar="INPUT", help="files, folders, globs, URLs")
    add(
        "--tokenizer",
        type=path_or_url,
        required=True,
        metavar="NAME",
        help="a Hugging Face name, a folder, a URL or bytes",
    )
    add(
        "--out",
        type=path_or_url,
        metavar="DIR",
        help="a new folder or URL, or an unfinished one to resume",
    )
    add("--field", metavar="NAME", help="holds the text; or PROMPT,COMPLETION")
    add("--format", choices=get_args(Format), help="default: by each file's name")
    add(
        "--split",
        metavar="NAME",
        help="a text file's documents: file (default), paragraph or line; or a dataset's split",
    )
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
        "a Hugging Face dataset", "It is streamed in place of INPUT. --split defaults to train."
    ).add_argument
    add("--dataset", type=path_or_url, metavar="OWNER/NAME", help="its name on the hub")
    add("--config", metavar="NAME", help="its configuration, if it has several")
    add("--revision", metavar="NAME", help="a branch, tag or commit; default: main")
    add = parser.add_argument_group(
        "many machines",
        "hydra/launcher=slurm, with any hydra.launcher.KEY=VALUE, submits all tasks.",
    ).add_argument
    add("--tasks", type=at_least(1, 100_000), metavar="N", help="how many tasks share the work")
    add("--task", type=at_least(0), metavar="I", help="which one this is, from 0")
    add(
        "--part-size",
        type=size,
        metavar="N",
        help="bytes of input in a unit of work; default: auto",
    )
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
    args.overrides = [text for text in args.inputs if _OVERRIDE.match(text)]
    args.inputs = [text for text in args.inputs if text not in args.overrides]
    _check_flags(args)
    return run(args)


def run(args: argparse.Namespace) -> int:
    """Run the parsed command: here, as one task, or by submitting its tasks."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # worker processes use the cores better

    from meshmoe.trainer.data.prepare.folder import open_folder
    from meshmoe.trainer.data.prepare.progress import OtherCommit

    slurm = _slurm_config(args)
    if args.out is None:
        _show(_recipe(args, None), args.show)
        return 0
    folder = open_folder(locate(args.out, "--out"))
    require_readable("--out", folder.path)
    with writing_to(folder.path):
        try:
            _write(args, folder, slurm)
        except OtherCommit:  # the branch moved while the first tasks started. Take the pinned one.
            _write(args, folder, slurm)
    return 0


def _write(args: argparse.Namespace, folder: "Folder", slurm: "SlurmConfig | None") -> None:
    from meshmoe.trainer.data.prepare import report
    from meshmoe.trainer.data.prepare.parts import Task
    from meshmoe.trainer.data.prepare.run import prepare

    recipe = _recipe(args, folder)
    _show(recipe, args.show or 0)
    if slurm is None:
        task = None if args.task is None else Task(args.task, args.tasks)
        manifest = prepare(recipe, folder, args.workers or usable_cores(), task)
    else:
        from meshmoe.trainer.sweep.prepare_job import submit_prepare

        cores = slurm.cpus_per_task
        if cores == "auto":
            cores = args.workers or _CORES_OF_A_TASK
        changes: dict[str, object] = {
            "overrides": [],
            "show": None,
            "workers": args.workers or cores,
        }

        def task_command(number: int) -> Callable[[], int]:
            flags = argparse.Namespace(**vars(args) | changes | {"task": number})
            return functools.partial(run, flags)

        slurm = dataclasses.replace(slurm, cpus_per_task=cores)
        manifest = submit_prepare(recipe, folder, slurm, args.tasks, task_command)
    if manifest is not None:
        print(*report.summary(manifest, folder.path, args.seq_length), sep="\n")


def _show(recipe: "Recipe", count: int) -> None:
    from meshmoe.trainer.data.prepare import report

    for sample in itertools.islice(report.samples(recipe), count):
        encoding = sys.stdout.encoding  # the terminal may lack some characters
        print(printable(sample).encode(encoding, "replace").decode(encoding))


def _check_flags(args: argparse.Namespace) -> None:
    """Refuse flags that are missing, or that do not go together."""
    if bool(args.inputs) == bool(args.dataset):
        raise UserError("Give INPUT files, folders, globs or URLs, or else --dataset NAME.")
    if args.out is None and not args.show:
        raise UserError("Give --out DIR to write the corpus, or --show N to look at it first.")
    for key in ("format", "plain_quotes") if args.dataset else ("config", "revision"):
        if getattr(args, key):
            reason = "with" if args.dataset else "without"
            raise UserError(f"--{key.replace('_', '-')} would do nothing {reason} --dataset.")
    if not args.dataset and args.split not in (None, *get_args(Split)):
        choices = listed(get_args(Split))
        raise UserError(f"--split takes {choices}, not '{args.split}'. Or add --dataset NAME.")
    if args.out is None and (args.tasks or args.task is not None or args.overrides):
        raise UserError("Tasks need --out DIR, a folder or a URL that they all reach.")
    if args.task is not None and args.task >= (args.tasks or 0):
        raise UserError(f"--task {args.task} needs --tasks N above it: tasks count from 0 to N-1.")


def _slurm_config(args: argparse.Namespace) -> "SlurmConfig | None":
    """Return the launcher's settings, or None if this process does the work."""
    slurm = None
    if args.overrides:
        from meshmoe.trainer.compose.app import App

        defaults = [_SIGNAL_DELAY] if "hydra/launcher=slurm" in args.overrides else []
        slurm = App("prepare", [*defaults, *args.overrides], launches=True).slurm_config()
    if slurm is not None and (args.task is not None or not args.tasks):
        raise UserError("hydra/launcher=slurm needs --tasks N, and numbers them: give no --task.")
    if slurm is None and args.tasks and args.task is None:
        raise UserError("--tasks needs --task I, or hydra/launcher=slurm to submit them all.")
    return slurm


def _recipe(args: argparse.Namespace, folder: "Folder | None") -> "Recipe":
    """Find the inputs and load the tokenizer."""
    from meshmoe.trainer.data.prepare.hub_dataset import DatasetRecord, open_dataset
    from meshmoe.trainer.data.prepare.inputs import find_files, named_format
    from meshmoe.trainer.data.prepare.load_tokenizer import load_encoder
    from meshmoe.trainer.data.prepare.progress import pinned_dataset
    from meshmoe.trainer.data.prepare.recipe import Recipe

    options, dataset = _options(args), None
    if args.dataset:
        split, revision = args.split or "train", args.revision or "main"
        wanted = DatasetRecord(args.dataset, args.config, split, revision)
        dataset, files = open_dataset(wanted, pinned_dataset(folder) if folder else None)
        logger.info(f"dataset  {dataset.name}, {dataset.config}, {split}, at {dataset.commit}")
    else:
        files, not_data, held_out = find_files(args.inputs, folder.path if folder else None)
        _refuse_unused_flags(options, {options.format or named_format(one.path) for one in files})
        if not_data:
            logger.info("note     not read as data: %s", listed(not_data[:5]))
        if held_out:
            names = listed(held_out[:5])
            logger.info("note     not read, as they are named for evaluation: %s", names)
    return Recipe(files, load_encoder(options, args.add_image_tokens), dataset)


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
    options["split"] = args.split if args.split and not args.dataset else Options.split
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
