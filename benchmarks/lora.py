"""Compares LoRA's speed and memory with those of transformers with PEFT, in alternating runs.

python -m benchmarks.lora [--rounds N] [overrides]

Both load the same random Qwen3-MoE of 495M parameters, and adapt its attention and its experts.
"""

import argparse
import statistics
import tempfile

from benchmarks.report import Run, summarise
from benchmarks.rows import make_job
from benchmarks.runs import python, run_module, run_ours

SHAPE = (
    "model=bench model.hidden_size=1024 model.num_layers=8 model.num_attention_heads=16 "
    "model.num_query_groups=8 model.vocab_size=32768 model.moe.ffn_hidden_size=512"
)
RUN = (
    "lora=all precision=bf16 data.tokenizer=bytes train.seq_length=512 train.global_batch_size=4 "
    "train.steps=6 train.log_every=1 eval.every=0"
)
_PEERS = {"transformers with PEFT": [], "the same, with our allocator": ["--our-allocator"]}


def save_model(folder: str) -> None:
    """Write the base model, in bf16."""
    from benchmarks.peer import qwen3_moe

    model = qwen3_moe(make_job(SHAPE.split()).config.model, "grouped_mm")
    model.bfloat16().save_pretrained(folder)


def _measure(overrides: list[str], rounds: int) -> dict[str, list[Run]]:
    job, runs = make_job(overrides), dict[str, list[Run]]()
    tokens = job.config.train.global_batch_size * job.config.train.seq_length
    for _ in range(rounds):
        logs = {
            name: run_module("benchmarks.peer", "peft", *flags, *overrides)
            for name, flags in _PEERS.items()
        }
        logs["meshmoe"] = run_ours(overrides, job.steps)
        logs["meshmoe, nf4"] = run_ours([*overrides, "lora.base_dtype=nf4"], job.steps)
        for name, rows in logs.items():
            runs.setdefault(name, []).append(summarise(rows, tokens, peak_speed=1))
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for train.py, for both sides")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side (default: 3)")
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        # In a child, as on Linux a process's peak memory starts at its parent's.
        python("-c", "import sys, benchmarks.lora as b; b.save_model(sys.argv[1])", folder)
        runs = _measure([f"model.path={folder}", *RUN.split(), *args.overrides], args.rounds)
    speeds = {name: statistics.median(run.speed for run in some) for name, some in runs.items()}
    memory = {name: statistics.median(run.memory for run in some) for name, some in runs.items()}
    fastest, smallest = max(map(speeds.__getitem__, _PEERS)), min(map(memory.__getitem__, _PEERS))
    print("Medians, and their ratios to the better of the peer's two:")
    for name, some in runs.items():
        print(
            f"{name:30} {speeds[name]:7,.0f} tokens/s ({speeds[name] / fastest:.2f} x)  "
            f"{memory[name] / 1e9:.2f} GB ({memory[name] / smallest:.2f} x)  "
            f"last loss {some[-1].loss:.3f}"
        )


if __name__ == "__main__":
    main()
