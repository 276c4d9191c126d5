"""Compares greedy generation with transformers': the tokens, and the tokens a second.

python -m benchmarks.generate [--model NAME] [--tokens 128] [--rounds 3]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import transformers

from meshmoe.trainer.data.tokenizer import Tokenizer
from meshmoe.trainer.engine.generate import generate
from meshmoe.trainer.pretrained.stored import open_model

_PROMPT = "The history of the printing press begins"


def _compare(name: str, dtype: torch.dtype, count: int, rounds: int) -> str:
    stored, device = open_model(name), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    prompt = Tokenizer(stored.tokenizer_files, name).encode_prompt(_PROMPT)
    ours = stored.load(device, dtype, (), "")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    theirs.generation_config.eos_token_id = None  # both sides make all the tokens
    limits = {
        "count": count,
        "window": stored.context_length,
        "vocabulary": theirs.config.vocab_size,
    }

    def run_ours() -> list[int]:
        return list(generate(ours, prompt, temperature=0, seed=0, ends=(), **limits))

    def run_theirs() -> list[int]:
        ids = torch.tensor([prompt], device=device)
        out = theirs.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
        )
        return out[0, len(prompt) :].tolist()

    sides: dict[str, Callable[[], list[int]]] = {"meshmoe": run_ours, "transformers": run_theirs}
    outputs = [run() for run in sides.values()]  # which also warms both up
    speeds: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, run in sides.items():
            started = time.perf_counter()
            speeds[side].append(len(run()) / (time.perf_counter() - started))
    fast, slow = map(statistics.median, speeds.values())
    same = next((n for n, (a, b) in enumerate(zip(*outputs, strict=True)) if a != b), count)
    return (
        f"{dtype}: meshmoe {fast:.1f} tokens/s, transformers {slow:.1f}, {fast / slow:.2f} x. "
        f"The first {same} of {count} tokens are the same."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for dtype in (torch.float32, torch.bfloat16):
        print(_compare(args.model, dtype, args.tokens, args.rounds), flush=True)


if __name__ == "__main__":
    main()
