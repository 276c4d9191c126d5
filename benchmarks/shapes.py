"""Scores a model of `experiment=shapes` on the held-out questions, and its export in transformers.

python -m benchmarks.shapes RUN EXPORT [HELDOUT]
"""

import argparse
import json
import random
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from PIL import Image

from meshmoe.trainer.data.tokenizer import Tokenizer
from meshmoe.trainer.engine.generate import generate
from meshmoe.trainer.pretrained.image_prompt import encode_with_images
from meshmoe.trainer.pretrained.stored import open_model

Answerer = Callable[[str, Path], str]  # from a question and a picture
_MAX_TOKENS, _SHUFFLES = 12, 4


def in_meshmoe(run: str) -> Answerer:
    """Answer greedily, as `meshmoe generate --chat --image` does."""
    stored = open_model(run)
    model = stored.load(torch.device("cpu"), torch.float32, (), "")
    tokenizer = Tokenizer(stored.tokenizer_files, run)

    def answer(question: str, picture: Path) -> str:
        prompt, images = encode_with_images(question, [str(picture)], stored, tokenizer, chat=True)
        tokens = generate(
            model,
            prompt,
            count=_MAX_TOKENS,
            window=stored.context_length,
            vocabulary=tokenizer.size,
            temperature=0,
            seed=0,
            ends=stored.stop_tokens,
            images=images,
        )
        return tokenizer.decode(list(tokens))

    return answer


def in_transformers(export: str) -> Answerer:
    """Answer greedily with transformers' model, tokenizer and image processor."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(export, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(export)

    def answer(question: str, picture: Path) -> str:
        image = processor(images=[Image.open(picture)], return_tensors="pt")
        content = [{"type": "image"}, {"type": "text", "text": question}]
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )
        count = len(image["pixel_values"]) // processor.merge_size**2
        ids = tokenizer(text.replace("<|image_pad|>", "<|image_pad|>" * count), return_tensors="pt")
        types = (ids["input_ids"] == model.config.image_token_id).int()
        out = model.generate(
            **ids, **image, mm_token_type_ids=types, max_new_tokens=_MAX_TOKENS, do_sample=False
        )
        return tokenizer.decode(out[0, types.shape[1] :], skip_special_tokens=True)

    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("export")
    parser.add_argument("heldout", type=Path, nargs="?", default=Path("shapes/heldout.jsonl"))
    args = parser.parse_args()
    questions, pictures, truths = [], [], []
    for line in args.heldout.read_text().splitlines():
        user, assistant = json.loads(line)["messages"]
        pictures.append(args.heldout.parent / user["content"][0]["image"])
        questions.append(user["content"][1]["text"])
        truths.append(assistant["content"])

    def agreement(answers: list[str], others: list[str]) -> str:
        return f"{statistics.fmean(a == b for a, b in zip(answers, others, strict=True)):.1%}"

    answer = in_meshmoe(args.run)
    ours = list(map(answer, questions, pictures))
    others = random.Random(0).sample(pictures * _SHUFFLES, len(pictures) * _SHUFFLES)
    shuffled = list(map(answer, questions * _SHUFFLES, others))
    theirs = list(map(in_transformers(args.export), questions, pictures))
    print(f"Right answers to {len(truths)} held-out questions: {agreement(ours, truths)}")
    print(f"With the pictures shuffled: {agreement(shuffled, truths * _SHUFFLES)}; chance is 25%")
    print(f"Answers that the export gives too, in transformers: {agreement(ours, theirs)}")


if __name__ == "__main__":
    main()
