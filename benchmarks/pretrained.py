"""Checks a real pretrained model: its loss against transformers, upcycling, and export memory.

python -m benchmarks.pretrained TEXT_FILE [--model NAME] [--steps 30]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from torch.nn.functional import cross_entropy

from benchmarks.runs import read_metrics
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.data.loader import Loader

_BATCH, _LENGTH = 4, 128
_UPCYCLED = "model.upcycle=true model.moe.num_experts"


def _python(*arguments: str) -> int:
    """Run Python with these arguments, and return its peak resident memory in bytes."""
    # Go through a small process, because a child's peak starts from its parent's size.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=2);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", measure, sys.executable, *arguments]
    return 1024 * int(subprocess.check_output(command))


def _fine_tune_with_defaults(name: str, text: Path) -> None:
    """Print the held-out loss before and after 12 default steps, as transformers scores it."""
    overrides = f"model.path={name}", "data=text", f"data.path={text}", "precision=fp32"
    _python("-m", "meshmoe", "train", *overrides, "train.steps=12", "run_dir=tuned")
    _python("-m", "meshmoe", "checkpoint", "export", "tuned", "tuned-out")
    config = App("train", overrides).config()
    size, (samples,) = config.train.global_batch_size, open_corpus(config).evaluation.values()
    loader = Loader(sys.maxsize, size, size, 0, 1, torch.device("cpu"))
    for label, path in (("before", name), ("of the export", "tuned-out")):
        model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        with torch.no_grad():
            losses = [
                cross_entropy(model(one.tokens).logits.flatten(0, 1), one.labels.flatten()).item()
                for batch, _ in loader.evaluation_batches(samples, config.eval.batches)
                for one in batch
            ]
        print(f"== held-out loss {label}, in transformers: {sum(losses) / len(losses):.6f}")
    print(f"== after 12 steps, in meshmoe: {read_metrics('tuned')[-1]['eval_loss']:.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a dense model")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    text = args.text.absolute()
    settings = (
        f"model=pretrained data=text data.shuffle=false precision=fp32 train.seq_length={_LENGTH} "
        f"train.global_batch_size={_BATCH} train.log_every=1 eval.batches=4 checkpoint.every=0 "
        "schedule.warmup_steps=10"
    )

    def train(folder: str, more: str) -> list[dict[str, float]]:
        paths = f"model.path={args.model}", f"data.path={text}", f"run_dir={folder}"
        _python("-m", "meshmoe", "train", *paths, *f"{settings} {more}".split())
        return read_metrics(folder)

    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        _fine_tune_with_defaults(args.model, text)
        dense = train("dense", "train.steps=1 optimizer=sgd optimizer.lr=0")[0]
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(args.model)
        ids = torch.tensor(tokenizer.encode(text.read_text()[:100_000])[: _BATCH * _LENGTH + 1])
        ids = ids.unfold(0, _LENGTH + 1, _LENGTH)
        reference = transformers.AutoModelForCausalLM.from_pretrained(
            args.model, dtype=torch.float32
        )
        reference_loss = reference(ids, labels=ids).loss.item()
        print(f"== loss {dense['loss']:.7f}; transformers {reference_loss:.7f}")

        rows = train(
            "moe",
            f"{_UPCYCLED}=4 parallel=ep2_fsdp optimizer.lr=5e-5 train.steps={args.steps}",
        )
        print(f"== upcycled: first loss {rows[0]['loss']:.7f}, last {rows[-1]['loss']:.4f}")
        print(f"== held out: dense {dense['eval_loss']:.4f}, upcycled {rows[-1]['eval_loss']:.4f}")
        _python("-m", "meshmoe", "checkpoint", "export", "moe", "served")
        generator = transformers.pipeline("text-generation", "served", dtype=torch.float32)
        print(
            f"== the export's loss on the first batch: {generator.model(ids, labels=ids).loss:.4f}"
        )
        print(f"== it generates: {generator('ROMEO:', max_new_tokens=24, do_sample=False)}")

        train("large", f"{_UPCYCLED}=13 train.steps=1 eval.every=0 train.freeze=[*,!norm]")
        idle, started = _python("-c", "import meshmoe.trainer.pretrained.export"), time.monotonic()
        flags = "--dtype=bf16", "--max-shard-size=500MB"
        peak = _python("-m", "meshmoe", "checkpoint", "export", "large", "out", *flags)
        size = sum(file.stat().st_size for file in Path("out").glob("*.safetensors"))
        print(
            f"== export of {size / 1e9:.2f} GB in shards of 500 MB: "
            f"{time.monotonic() - started:.0f} s, and "
            f"{(peak - idle) / 1e6:.0f} MB above the idle {idle / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    main()
