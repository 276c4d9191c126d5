"""Runs `verify` on random pairs of layouts: one for the decoder, and one for a vision encoder.

python -m benchmarks.vision_layouts [--count 50] [--seed 0] [--record FILE] [OVERRIDE ...]
"""

import itertools
import math
import random
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.drawn import verify_drawn
from benchmarks.layouts import factors, random_layouts
from benchmarks.rows import make_job
from meshmoe.trainer.config.layout import KEYS
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.parallel.vision.schedule import schedule
from meshmoe.trainer.verify.compare import STEPS
from tests.images import image_corpus

# As in the decoder, 2, 3, 4, 6 and 8 divide the heads and the width.
ENCODER = (
    "model.vision.num_layers=2 model.vision.hidden_size=96 model.vision.num_attention_heads=24 "
    "model.vision.ffn_hidden_size=24 model.vision.patch_size=4 train.seq_length=96"
)
_TOKEN_AXES = "pipeline", "data", "ring", "ulysses", "tensor"
_SHARES = {"many": 0.75, "some": 0.12, "few": 0.04}  # of the conversations that have images
_TRAINING = ["optimizer.vision_lr=0.001", "train.freeze=[vision]", "train.freeze=[vision.layers]"]


def write_corpora(folder: Path) -> None:
    """Prepare the corpora that `random_pairs` draws from."""
    for (name, share), pairs in itertools.product(_SHARES.items(), (False, True)):
        image_corpus(folder / f"{name}-{pairs}", rows=400, share=share, pairs=pairs)


def _encoder_settings(rng: random.Random, values: dict[str, str], folder: Path) -> list[str]:
    ranks = math.prod(int(values[KEYS[axis]]) for axis in _TOKEN_AXES)
    settings = [
        ENCODER,
        f"data=tokens data.path={folder}/{rng.choice([*_SHARES])}-{'objective' in values}",
    ]
    if rng.random() < 0.5:
        ranks = rng.choice([1, 2, 2, 3, 4, 4])
        settings.append(f"vision_plan=dist_train vision_plan.world_size={ranks}")
    sizes = factors(rng, ranks, "replicate", "fsdp", "ulysses", "tensor")
    if rng.random() < 0.5:  # FSDP may span the Ulysses ranks, or not
        sizes["fsdp"] *= sizes["ulysses"]
    for axis in ("fsdp", "ulysses", "tensor"):
        settings.append(f"{KEYS[axis].replace('parallel.', 'vision_plan.')}={sizes[axis]}")
    layers = min(2, int(values["model.num_layers"]))
    settings += [
        f"model.vision.deepstack_layers=[{','.join(map(str, range(rng.randint(0, layers))))}]",
        f"vision_plan.micro_batch_size={rng.choice(['null', 1, 3])}",
        f"seed={rng.randrange(1000)}",
        f"vision_plan.balance={rng.random() < 0.8}",
    ]
    saved = rng.choice(["auto", "auto", 0, 100])
    if "lora" in values:
        settings.append(rng.choice(["", "lora.apply_modules=['layers.{*}',vision]"]))
    else:
        settings.append(rng.choice(["", "", "train.freeze=[*,!vision]", *_TRAINING]))
    if settings[-1] != "train.freeze=[vision]" and ("lora" not in values or settings[-1]):
        settings.append(f"vision_plan.max_saved_patches={saved}")  # the encoder is trained
    return " ".join(settings).split()


def random_pairs(seed: int, folder: Path) -> Iterator[list[str]]:
    """Yield the overrides of distinct pairs without end. `folder` holds the corpora."""
    rng = random.Random(seed)
    for layout in random_layouts(seed):
        values = dict(override.split("=") for override in layout)
        values |= dict(one.split("=") for one in _encoder_settings(rng, values, folder))
        yield [f"{key}={value}" for key, value in values.items()]


def _cases(overrides: list[str]) -> set[str]:
    """Name the plan, the encoder's axes, and the kinds of step that `verify` meets in this pair."""
    job = make_job(overrides)
    config, layout = job.config, job.vision_layout
    cases: set[str] = {config.vision_plan.kind}
    cases |= {axis for axis in ("replicate", "fsdp", "ulysses", "tensor") if layout.size(axis) > 1}
    samples, size = open_corpus(config).train, config.train.global_batch_size
    for step in range(STEPS):
        images = samples.draw_images(step * size + np.arange(size), config.seed)
        if not images:
            cases.add("a step with no image")
        elif not schedule(images, job, streamed=False).flops.all():
            cases.add("a rank with no image")
    return cases


def main() -> int:
    def draw(seed: int, folder: Path) -> Iterator[list[str]]:
        write_corpora(folder)
        return random_pairs(seed, folder)

    return verify_drawn(__doc__, 50, draw, lambda pair: sorted(_cases(pair)))


if __name__ == "__main__":
    sys.exit(main())
