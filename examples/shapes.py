"""Draws pictures of coloured shapes, and writes a conversation for each question about them.

    python examples/shapes.py shapes
    meshmoe prepare shapes/train.jsonl --tokenizer bytes --add-image-tokens --patch-size 8 \\
        --out shapes/corpus

Every pair of a colour and a shape is equally common, so a model that cannot see is right on a
quarter of the questions. heldout.jsonl has pictures of its own.
"""

import argparse
import itertools
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = "red", "green", "blue", "yellow"
SHAPES = "circle", "square", "triangle", "cross"
SIDES = range(32, 65)  # of a picture, in pixels


def draw(colour: str, shape: str, rng: random.Random) -> Image.Image:
    """Draw one shape on black, at a random size and position."""
    width, height = rng.choice(SIDES), rng.choice(SIDES)
    size = round(rng.uniform(0.6, 0.95) * min(width, height))
    left, top = rng.randint(0, width - size), rng.randint(0, height - size)
    right, bottom, x, y = left + size - 1, top + size - 1, left + size // 2, top + size // 2
    picture = Image.new("RGB", (width, height))
    pen = ImageDraw.Draw(picture)
    if shape == "circle":
        pen.ellipse((left, top, right, bottom), colour)
    elif shape == "square":
        pen.rectangle((left, top, right, bottom), colour)
    elif shape == "triangle":
        pen.polygon([(x, top), (right, bottom), (left, bottom)], colour)
    else:
        pen.line((left, y, right, y), colour, size // 4)
        pen.line((x, top, x, bottom), colour, size // 4)
    return picture


def write_split(folder: Path, split: str, pictures: int) -> None:
    """Write `split`.jsonl, with two rows for each picture, and the pictures beside it."""
    rng, rows = random.Random(split), []
    (folder / split).mkdir(parents=True, exist_ok=True)
    pairs = itertools.cycle(itertools.product(COLOURS, SHAPES))
    for number, (colour, shape) in enumerate(itertools.islice(pairs, pictures)):
        name = f"{split}/{number}.png"
        draw(colour, shape, rng).save(folder / name)
        for question, answer in (("Which colour?", colour), ("Which shape?", shape)):
            content = [{"type": "image", "image": name}, {"type": "text", "text": question}]
            turns = [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]
            rows.append({"messages": turns})
    (folder / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description="Draws shapes, and writes questions about them.")
    parser.add_argument("folder", type=Path, nargs="?", default=Path("shapes"))
    parser.add_argument("--train", type=int, default=4000, help="pictures to train on")
    parser.add_argument("--heldout", type=int, default=160, help="pictures to hold out")
    args = parser.parse_args()
    write_split(args.folder, "train", args.train)
    write_split(args.folder, "heldout", args.heldout)


if __name__ == "__main__":
    main()
