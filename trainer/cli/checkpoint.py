"""`meshmoe checkpoint`: inspects, exports, averages, splits and merges checkpoints.

Each action imports torch only after it has checked its PATH, so that mistakes are refused at once.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from meshmoe.models.config.fields import DTYPE_NAMES
from meshmoe.trainer.arguments import Parser, at_least, path_or_url, size
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.format import (
    BASE,
    DATA_SOURCE,
    MODEL,
    OPTIMIZER,
    REFERENCE,
    TRAINING_DATA,
    BaseRecord,
)
from meshmoe.trainer.checkpoint.reading import Checkpoint, raise_if_damaged, read_json
from meshmoe.trainer.display import human, human_bytes, table
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.stores import absolute, require_writable

_CHECKPOINT_OR_RUN = "a checkpoint, or a run's folder for its newest"


def main(argv: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser(prog="meshmoe checkpoint")
    actions = parser.add_subparsers(required=True, metavar="{inspect,export,average,split,merge}")

    def add_action(
        name: str, run: Callable[[argparse.Namespace], None], does: str, path: str, **options: Any
    ) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=does, description=does)
        action.set_defaults(action=run)
        action.add_argument("path", type=path_or_url, metavar="PATH", help=path, **options)
        return action

    does = "show the step, the layout, the sizes and whether the checksums hold"
    add_action("inspect", _inspect, does, _CHECKPOINT_OR_RUN)
    does = "write a Hugging Face model, for transformers and for servers"
    export = add_action("export", _export, does, _CHECKPOINT_OR_RUN)
    does = "write the mean of several checkpoints' weights, as a checkpoint"
    average = add_action("average", _average, does, _CHECKPOINT_OR_RUN, nargs="+")
    does = "write a safetensors file for each rank of another layout"
    split = add_action("split", _split, does, _CHECKPOINT_OR_RUN)
    does = "join such files into a checkpoint that resumes"
    merge = add_action("merge", _merge, does, "a folder that split wrote")

    for action in (export, average, split, merge):
        action.add_argument("out", type=path_or_url, metavar="OUT", help="a new folder")
    export.add_argument(
        "--dtype",
        choices=[*DTYPE_NAMES, *DTYPE_NAMES.values(), "fp8"],
        metavar="{bf16,fp16,fp32,fp8}",
        help="default: the run's precision. fp8 has a scale for each 128 x 128 block",
    )
    export.add_argument(
        "--max-shard-size", type=size, default="2GB", metavar="SIZE", help="default: 2GB"
    )
    export.add_argument(
        "--transformers-only",
        action="store_true",
        help="neither convert nor refuse what vLLM would compute wrongly",
    )
    export.add_argument(
        "--adapter", action="store_true", help="write a LoRA run's adapters alone, for PEFT"
    )
    export.add_argument(
        "--source",
        type=path_or_url,
        metavar="MODEL",
        help="where the pretrained model is now, for LoRA's base and tensors that were not trained",
    )
    export.add_argument(
        "--trained-only",
        action="store_true",
        help="leave out those tensors: MTP layers, or an encoder that the run did not load",
    )
    average.add_argument(
        "--source", type=path_or_url, metavar="MODEL", help="where LoRA's base model is now"
    )
    for flag, kind in (("--tp", "tensor"), ("--ep", "expert"), ("--zero", "ZeRO")):
        split.add_argument(
            flag, type=at_least(1, 4096), default=1, metavar="N", help=f"{kind} ranks"
        )

    args = parser.parse_args(list(argv))
    if "out" in args:
        require_writable("OUT", args.out)
    args.action(args)
    return 0


def _inspect(args: argparse.Namespace) -> None:
    newest, *older = history.candidates("PATH", args.path)
    checkpoint = Checkpoint.open(newest)
    rows = _describe(checkpoint)
    if older:
        rows.append(("older", listed(path.name for path in older)))
    # Checksumming can take minutes, so show the rest first.
    print(*table(rows, "ll"), sep="\n", flush=True)
    problems = checkpoint.find_damage(checkpoint.payload_files)
    verdict = f"{len(problems)} FAILED" if problems else "ok, all match"
    print(*table([("checksums", verdict)], "ll"), flush=True)
    raise_if_damaged(newest, problems)


def _describe(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    state, manifest = checkpoint.state, checkpoint.manifest
    steps, samples = state.config["train"]["steps"], state.data[TRAINING_DATA].samples
    meshes = [
        f"{view}: {' x '.join(f'{axis} {size}' for axis, size in axes.items())}"
        for view, axes in state.layout.items()
    ]
    rows = [
        ("folder", f"{checkpoint.folder}: {manifest.kind}, format {manifest.format}"),
        ("step", f"{state.step} of {steps}: {state.tokens:,} tokens, {samples:,} samples"),
        ("layout", "\n".join(meshes)),
    ]
    if state.average_of:
        rows.append(
            ("average", "\n".join(f"{one.path}: step {one.step}" for one in state.average_of))
        )
    if sources := state.config["data"].get("sources"):
        counts = (f"{name} {state.data[DATA_SOURCE + name].samples:,}" for name in sources)
        rows.append(("sources", listed(counts)))
    parts = {"adapters" if checkpoint.has_adapters else "weights": MODEL, "optimizer": OPTIMIZER}
    if any(name.startswith(REFERENCE) for name in checkpoint.tensors):
        parts["reference"] = REFERENCE
    if checkpoint.has_adapters:
        base = read_json(checkpoint.folder, BASE, BaseRecord).source
        rows.append(("base", "random" if base is None else f"{base.path} {base.revision or ''}"))
    for label, prefix in parts.items():
        sizes = [one.bytes for name, one in checkpoint.tensors.items() if name.startswith(prefix)]
        values = human(sum(sizes) / 4)
        rows.append((label, f"{len(sizes)} tensors, {values} values, {human_bytes(sum(sizes))}"))
    total = sum(record.bytes for record in manifest.files.values())
    return [*rows, ("files", f"{len(manifest.files)}, {human_bytes(total)}")]


def _export(args: argparse.Namespace) -> None:
    checkpoint = history.newest_verified(args.path)
    from meshmoe.trainer.pretrained.export import export
    from meshmoe.trainer.pretrained.peft_export import export_adapter

    out = absolute(args.out, "OUT")
    dtype, for_vllm = DTYPE_NAMES.get(args.dtype, args.dtype), not args.transformers_only
    untrained = {"trained_only": args.trained_only, "source_path": args.source}
    if args.adapter and args.dtype == "fp8":
        raise UserError("--adapter cannot take --dtype fp8, which is for a merged model.")
    if args.adapter and (args.trained_only or args.transformers_only):
        raise UserError("--adapter takes neither --trained-only nor --transformers-only.")
    if args.source and args.trained_only and not checkpoint.has_adapters:
        raise UserError("--source has no effect with --trained-only. Drop one.")
    if args.adapter:
        summary = export_adapter(checkpoint, out, dtype, args.source)
    else:
        summary = export(
            checkpoint, out, dtype, args.max_shard_size, for_vllm=for_vllm, **untrained
        )
    files = "file" if summary.num_files == 1 else "files"
    print(
        f"Exported step {checkpoint.state.step} to {args.out} as {summary.architecture}: "
        f"{human_bytes(summary.bytes)} of {summary.dtype} in {summary.num_files} {files}"
    )
    for note in summary.notes:
        print(note)


def _average(args: argparse.Namespace) -> None:
    # A run's damaged newest is refused: a fallback would average a step that was not asked for.
    paths = [history.candidates("PATH", path)[:1] for path in args.path]
    checkpoints = [history.newest_good(path, lambda _: None).checkpoint for path in paths]
    if len(checkpoints) < 2:
        raise UserError(
            "An average takes two or more PATHs and then OUT, and a run's folder stands for its "
            "newest checkpoint. For all of them, give RUN/checkpoints/step-??????"
        )
    if args.source and not any(checkpoint.has_adapters for checkpoint in checkpoints):
        raise UserError("--source has no effect: none of these checkpoints has LoRA adapters.")
    from meshmoe.trainer.checkpoint.average import (
        Input,
        average,
        require_same_init,
        require_same_model,
    )
    from meshmoe.trainer.pretrained.base import checkpoint_source

    require_same_model(checkpoints)
    require_same_init(checkpoints)
    inputs = []
    for checkpoint in checkpoints:
        checkpoint.require_checksums()
        weights = {MODEL: checkpoint_source(checkpoint, moved_to=args.source)}
        if any(name.startswith(REFERENCE) for name in checkpoint.tensors):
            weights[REFERENCE] = checkpoint_source(checkpoint, None, args.source, prefix=REFERENCE)
        inputs.append(Input(checkpoint, weights))
    state = average(inputs, absolute(args.out, "OUT"))
    steps = listed(one.step for one in state.average_of)
    print(f"Averaged steps {steps}. To train from it: checkpoint.init_from={args.out}")
    if any(checkpoint.has_adapters for checkpoint in checkpoints):
        print("The adapters were merged into their base first, so it holds the full weights.")


def _split(args: argparse.Namespace) -> None:
    checkpoint = history.newest_verified(args.path)
    from meshmoe.trainer.checkpoint.split import SplitLayout, split

    layout = SplitLayout(args.tp, args.ep, args.zero)
    split(checkpoint, absolute(args.out, "OUT"), layout)
    count = len(layout.file_names())
    files = "file" if count == 1 else "files"
    print(f"Split step {checkpoint.state.step} into {count} shard {files} in {args.out}")


def _merge(args: argparse.Namespace) -> None:
    source = history.existing_folder("PATH", args.path)
    from meshmoe.trainer.checkpoint.split import merge

    state = merge(source, absolute(args.out, "OUT"))
    verb, key = ("train", "init_from") if state.average_of else ("resume", "resume_from")
    print(f"Merged step {state.step}. To {verb} from it: checkpoint.{key}={args.out}")
