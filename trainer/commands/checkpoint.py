"""`meshmoe checkpoint`"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from trainer.checkpoint import history
from trainer.checkpoint.format import MODEL, OPTIMIZER, TRAINING_DATA
from trainer.checkpoint.reading import Checkpoint, require_whole
from trainer.commands.arguments import Parser
from trainer.errors import listed
from trainer.metrics.summary import human


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"takes an integer ≥ 1, not '{text}'")
    return int(text)


def main(argv: Sequence[str]) -> int:
    parser = Parser(prog="meshmoe checkpoint")
    actions = parser.add_subparsers(required=True, metavar="{inspect,split,merge}")
    whole = "a checkpoint, or a run's folder for its newest"
    for action, does, path in (
        (_inspect, "show the step, the layout, the sizes and whether the checksums hold", whole),
        (_split, "write a safetensors file for each rank of another layout", whole),
        (_merge, "join such files into a checkpoint that resumes", "a folder that split wrote"),
    ):
        own = actions.add_parser(action.__name__.lstrip("_"), help=does, description=does)
        own.set_defaults(action=action)
        own.add_argument("path", metavar="PATH", help=path)
        if action is not _inspect:
            own.add_argument("out", metavar="OUT", help="a new folder")
        if action is _split:
            for flag, kind in (("--tp", "tensor"), ("--ep", "expert"), ("--zero", "ZeRO")):
                own.add_argument(flag, type=_count, default=1, metavar="N", help=f"{kind} ranks")
    args = parser.parse_args(list(argv))
    args.action(args)
    return 0


def _inspect(args: argparse.Namespace) -> None:
    newest, *older = history.candidates("PATH", args.path)
    checkpoint = Checkpoint.open(newest)
    state, manifest = checkpoint.state, checkpoint.manifest
    lines = {
        "folder": f"{newest}: {manifest.kind}, format {manifest.format}",
        "step": f"{state.step} of {state.config['train']['steps']}: {state.tokens:,} tokens, "
        f"{state.data[TRAINING_DATA].samples:,} samples",
        "layout": f"\n{'':<11}".join(
            f"{view}: {' x '.join(f'{axis} {size}' for axis, size in axes.items())}"
            for view, axes in state.layout.items()
        ),
    }
    for label, prefix in (("weights", MODEL), ("optimizer", OPTIMIZER)):
        sizes = [one.bytes for name, one in checkpoint.tensors.items() if name.startswith(prefix)]
        lines[label] = f"{len(sizes)} tensors, {human(sum(sizes) / 4)} values, {human(sum(sizes))}B"
    total = sum(record.bytes for record in manifest.files.values())
    lines["files"] = f"{len(manifest.files)}, {human(total)}B"
    if older:
        lines["older"] = listed(path.name for path in older)
    print(*(f"{label:<11}{text}" for label, text in lines.items()), sep="\n", flush=True)
    faults = checkpoint.faults(checkpoint.tensor_files)
    print(f"{'checksums':<11}{f'{len(faults)} FAILED' if faults else 'ok, all match'}", flush=True)
    require_whole(newest, faults)


def _split(args: argparse.Namespace) -> None:
    paths = history.candidates("PATH", args.path)
    found = history.newest_good(paths, Checkpoint.require_checksums)
    for warning in found.warnings():
        print(f"warning: {warning}", file=sys.stderr)
    from trainer.checkpoint.split import Sizes, split

    sizes = Sizes(args.tp, args.ep, args.zero)
    split(found.checkpoint, Path(args.out), sizes)
    step, files = found.checkpoint.state.step, len(sizes.file_names())
    print(f"Split step {step} into {files} shard file{'s' * (files > 1)} in {args.out}")


def _merge(args: argparse.Namespace) -> None:
    source = history.existing_folder("PATH", args.path)
    from trainer.checkpoint.split import merge

    state = merge(source, Path(args.out))
    print(f"Merged step {state.step}. To go on from it: checkpoint.resume_from={args.out}")
