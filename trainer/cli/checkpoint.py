"""`meshmoe checkpoint`"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.format import DATA_SOURCE, MODEL, OPTIMIZER, TRAINING_DATA
from meshmoe.trainer.checkpoint.reading import Checkpoint, require_whole
from meshmoe.trainer.cli.arguments import Parser, at_least, local, size
from meshmoe.trainer.config.fields import DTYPE_NAMES
from meshmoe.trainer.display import human, human_bytes
from meshmoe.trainer.errors import listed


def main(argv: Sequence[str]) -> int:
    parser = Parser(prog="meshmoe checkpoint")
    actions = parser.add_subparsers(required=True, metavar="{inspect,export,split,merge}")
    whole = "a checkpoint, or a run's folder for its newest"
    for action, does, path in (
        (_inspect, "show the step, the layout, the sizes and whether the checksums hold", whole),
        (_export, "write a Hugging Face model, for transformers and for servers", whole),
        (_split, "write a safetensors file for each rank of another layout", whole),
        (_merge, "join such files into a checkpoint that resumes", "a folder that split wrote"),
    ):
        own = actions.add_parser(action.__name__.lstrip("_"), help=does, description=does)
        own.set_defaults(action=action)
        own.add_argument("path", type=local, metavar="PATH", help=path)
        if action is not _inspect:
            own.add_argument("out", type=local, metavar="OUT", help="a new folder")
        if action is _export:
            kinds = {
                "choices": [*DTYPE_NAMES, *DTYPE_NAMES.values()],
                "metavar": "{bf16,fp16,fp32}",
            }
            own.add_argument("--dtype", help="default: the run's precision", **kinds)  # type: ignore[arg-type]
            own.add_argument(
                "--max-shard-size", type=size, default="2GB", metavar="SIZE", help="default: 2GB"
            )
            own.add_argument(
                "--transformers-only",
                action="store_true",
                help="neither convert nor refuse what vLLM would compute wrongly",
            )
        if action is _split:
            for flag, kind in (("--tp", "tensor"), ("--ep", "expert"), ("--zero", "ZeRO")):
                own.add_argument(
                    flag, type=at_least(1, 4096), default=1, metavar="N", help=f"{kind} ranks"
                )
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
    if mixed := state.config["data"].get("sources"):
        lines["sources"] = ", ".join(f"{n} {state.data[DATA_SOURCE + n].samples:,}" for n in mixed)
    for label, prefix in (("weights", MODEL), ("optimizer", OPTIMIZER)):
        sizes = [one.bytes for name, one in checkpoint.tensors.items() if name.startswith(prefix)]
        lines[label] = (
            f"{len(sizes)} tensors, {human(sum(sizes) / 4)} values, {human_bytes(sum(sizes))}"
        )
    total = sum(record.bytes for record in manifest.files.values())
    lines["files"] = f"{len(manifest.files)}, {human_bytes(total)}"
    if older:
        lines["older"] = listed(path.name for path in older)
    print(*(f"{label:<11}{text}" for label, text in lines.items()), sep="\n", flush=True)
    faults = checkpoint.faults(checkpoint.tensor_files)
    print(f"{'checksums':<11}{f'{len(faults)} FAILED' if faults else 'ok, all match'}", flush=True)
    require_whole(newest, faults)


def _export(args: argparse.Namespace) -> None:
    checkpoint = history.newest_checked(args.path)
    from meshmoe.trainer.pretrained.export import export

    out = Path(args.out).expanduser()
    dtype, for_vllm = DTYPE_NAMES.get(args.dtype, args.dtype), not args.transformers_only
    done = export(checkpoint, out, dtype, args.max_shard_size, for_vllm=for_vllm)
    print(
        f"Exported step {checkpoint.state.step} to {args.out} as {done.family.architecture}: "
        f"{human_bytes(done.bytes)} of {done.dtype} in {done.shards} file{'s' * (done.shards > 1)}"
    )
    for note in done.notes:
        print(note)


def _split(args: argparse.Namespace) -> None:
    checkpoint = history.newest_checked(args.path)
    from meshmoe.trainer.checkpoint.split import Sizes, split

    sizes = Sizes(args.tp, args.ep, args.zero)
    split(checkpoint, Path(args.out), sizes)
    step, files = checkpoint.state.step, len(sizes.file_names())
    print(f"Split step {step} into {files} shard file{'s' * (files > 1)} in {args.out}")


def _merge(args: argparse.Namespace) -> None:
    source = history.existing_folder("PATH", args.path)
    from meshmoe.trainer.checkpoint.split import merge

    state = merge(source, Path(args.out))
    print(f"Merged step {state.step}. To go on from it: checkpoint.resume_from={args.out}")
