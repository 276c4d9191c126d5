"""Small corpora of conversations with images.

    folder = image_corpus(tmp_path / "a")             # then: data=tokens data.path={folder}
    image_corpus("b", rows=200, share=0.1, seed=1)    # few rows have an image
    image_corpus("c", pairs=True)                     # for objective=dpo
    image_corpus("d", share=0)                        # no image, and the same tokenizer

Images have 1 to 16 tokens (8 x 8 to 32 x 32 pixels by default), and a row has up to three. Every
conversation, or pair, fits `train.seq_length=64`. The tokenizer is `bytes` with added tokens.
"""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

from meshmoe.trainer.cli.prepare import main

VISION_START, VISION_END, IMAGE_TOKEN, VIDEO_TOKEN, VOCABULARY = 258, 259, 260, 261, 262

# Like ChatML with images, but shorter in bytes.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a{% endif %}"
)
_SHAPES = (1, 1), (4, 4), (1, 2), (2, 2), (3, 1), (2, 3), (4, 2)  # in tokens


def noise(width, height, seed=0):
    """Return an RGB image of random pixels."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def saved(image, kind="PNG", **options):
    """Return the bytes of an image's file."""
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def image_corpus(folder, rows=64, seed=0, *, share=0.75, pairs=False, patch_size=4, merge_size=2):
    """Prepare `rows` conversations into `folder`, of which about `share` have images."""
    folder, rng = Path(folder).absolute(), np.random.default_rng(seed)
    inputs = folder.with_name(f"{folder.name}-inputs")
    inputs.mkdir(parents=True)
    window, lines = patch_size * merge_size, []

    def word():
        return "".join(rng.choice(list("abcdefgh"), rng.integers(2, 5)))

    for row in range(rows):
        content, space = [{"type": "text", "text": word()}], 18 if pairs else 44
        for number in range(rng.choice([1, 1, 2, 3]) if rng.random() < share else 0):
            height, width = _SHAPES[rng.integers(len(_SHAPES))]
            if (space := space - height * width - 2) >= 0:
                name = f"{row}-{number}.png"
                noise(width * window, height * window, [seed, row, number]).save(inputs / name)
                content.insert(rng.integers(len(content) + 1), {"type": "image", "image": name})
        answer = word()
        answers = {"chosen": answer, "rejected": answer.upper()} if pairs else {"response": answer}
        lines.append(json.dumps({"prompt": [{"role": "user", "content": content}], **answers}))
    (inputs / "rows.jsonl").write_text("\n".join(lines))
    (inputs / "template.jinja").write_text(TEMPLATE)
    flags = [f"--patch-size={patch_size}", f"--merge-size={merge_size}", "--add-image-tokens"]
    flags += [f"--chat-template={inputs / 'template.jinja'}", "--tokenizer=bytes", "--workers=1"]
    with contextlib.redirect_stdout(io.StringIO()):
        main([str(inputs / "rows.jsonl"), f"--out={folder}", *flags])
    return folder
