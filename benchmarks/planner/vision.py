"""Predicted memory and step time with a vision encoder, against real runs on 2 CPU ranks.

python -m benchmarks.planner.vision

Each case is the planner's best layout under some pins. The first has none, so it is the pick.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.planner.trials import measure_in_turn, search_for
from meshmoe.trainer.planner.report import describe_layouts
from tests.images import image_corpus

_RUN = (
    "model=tiny_vl model.vision.num_layers=4 model.vision.hidden_size=128 "
    "model.vision.ffn_hidden_size=512 data=tokens train.seq_length=128 "
    "train.global_batch_size=16 parallel.world_size=2"
)
_SHARED = "vision_plan=hetero_parallel parallel.pipeline_parallel_size=1"
_CASES = (
    "",
    f"{_SHARED} vision_plan.tensor_parallel_size=2",
    f"{_SHARED} vision_plan.ulysses_parallel_size=2",
    f"{_SHARED} vision_plan.max_saved_patches=0 vision_plan.micro_batch_size=8",
    "vision_plan=dist_train",
    "vision_plan=dist_train train.micro_batch_size=16",
    f"{_SHARED} train.freeze=[vision]",
    "vision_plan=dist_train train.freeze=[vision]",
    f"{_SHARED} lora=all",
)
_STEPS = 7
_RESERVED = 0.05  # of the memory, which a plan leaves free for the error of its estimate


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        data = f"data.path={image_corpus(Path(folder, 'corpus'), rows=1000)}"
        estimates = [search_for(_RUN, data, pins).ranked()[0] for pins in _CASES]
        results = measure_in_turn(estimates, _STEPS, warm_up=4)
    bounded = True
    for pins, estimate, result in zip(_CASES, estimates, results, strict=True):
        ours, real = estimate.memory.peak, result.peak_memory_bytes
        bounded = bounded and ours >= (1 - _RESERVED) * real
        print(
            f"{pins or 'the pick'}\n  {describe_layouts(estimate)}\n"
            f"  {ours / 1e6:.1f} MB predicted, {real / 1e6:.1f} measured: {ours / real - 1:+.0%}; "
            f"{estimate.tokens_per_second:,.0f} tokens/s predicted, "
            f"{result.tokens_per_second:,.0f} measured"
        )
    return int(not bounded)


if __name__ == "__main__":
    sys.exit(main())
