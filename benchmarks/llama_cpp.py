"""Trains small models, converts their exports to GGUF, and compares llama.cpp's text with ours.

python -m benchmarks.llama_cpp --converter convert_hf_to_gguf.py [--binary PATH]

They learn the licence by heart, so that their text depends on the context. The converter runs
in this Python, so its `gguf` package must be importable.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.rows import GPT_OSS, QWEN3_5

# llama.cpp takes only tokenizers that it knows, and this one is small.
_RUN = (
    "data=text data.tokenizer=HuggingFaceTB/SmolLM2-135M precision=fp32 model.vocab_size=49152 "
    "optimizer.lr=2e-3 model.num_layers=4 model.moe.num_experts=8 train.seq_length=64 "
    "train.global_batch_size=8 eval.every=0 model.max_position_embeddings=256"
)
_MODELS = {
    "qwen3_5_moe": [*QWEN3_5, "model.head_dim=64"],
    "gpt_oss": [*GPT_OSS, "model.sliding_layers=[0,2]", "model.sliding_window=16"],
}
_PROMPTS = "You may reproduce and", "Subject to the terms", "In no event and"
_TEXT = Path(__file__).resolve().parents[1] / "LICENSE"
_TOKENS = 40


def _output(*command: object) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def _check(name: str, args: argparse.Namespace, folder: Path) -> bool:
    meshmoe, gguf = (sys.executable, "-m", "meshmoe"), folder / "model.gguf"
    run, out = folder / "run", folder / "out"
    settings = f"data.path={_TEXT}", f"train.steps={args.steps}", f"run_dir={run}"
    _output(*meshmoe, "train", *_RUN.split(), *_MODELS[name], *settings)
    print(_output(*meshmoe, "checkpoint", "export", run, out), end="")
    _output(sys.executable, args.converter, out, "--outtype", "f32", "--outfile", gguf)
    same = 0
    for prompt in _PROMPTS:
        greedy = "--temperature=0", f"--max-new-tokens={_TOKENS}"
        ours = _output(*meshmoe, "generate", run, "--prompt", prompt, *greedy)
        exact = "--temp", 0, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-no-cnv"
        theirs = _output(args.binary, "-m", gguf, "-p", prompt, "-n", _TOKENS, *exact)
        same += ours.rstrip() == theirs.rstrip()
        print(f"  meshmoe   {ours.rstrip()!r}\n  llama.cpp {theirs.rstrip()!r}")
    print(f"== {name}: the same {_TOKENS} tokens for {same} of {len(_PROMPTS)} prompts", flush=True)
    return same == len(_PROMPTS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--converter", type=Path, required=True)
    parser.add_argument("--binary", default="llama-completion")
    parser.add_argument("--models", type=lambda text: text.split(","), default=list(_MODELS))
    parser.add_argument("--steps", type=int, default=200)
    args, passed = parser.parse_args(), []
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            passed.append(_check(name, args, Path(folder)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
