"""Conversations with images: their forms, their tokens, and what is refused."""

import base64
import csv
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import transformers

from meshmoe.trainer.data.pixels import open_image
from meshmoe.trainer.data.prepare import encode
from meshmoe.trainer.data.prepare.chat import encode_image_prompt
from meshmoe.trainer.data.prepared import open_prepared
from meshmoe.trainer.data.tokenizer import open_tokenizer
from meshmoe.trainer.errors import UserError
from tests.images import IMAGE_TOKEN, noise, saved
from tests.trainer.data.prepare.helpers import CHATML, chat, make_tokenizer, prepare, write_rows

QWEN = Path(__file__).with_name("templates") / "qwen3_5.jinja"
FLAGS = "--add-image-tokens", "--patch-size=4"
A, B = saved(noise(16, 8)), saved(noise(24, 16), "JPEG")  # of 2 and 6 tokens
PLACE = {"type": "image"}


@pytest.fixture(autouse=True)
def two_images(in_a_scratch_folder):
    Path("in/pictures").mkdir(parents=True)
    Path("in/a.png").write_bytes(A)
    Path("in/pictures/test b.jpg").write_bytes(B)


def text(words):
    return {"type": "text", "text": words}


def image(source):
    return {"type": "image", "image": source}


def around(first, second):
    return chat([first, text("or"), second], [text("no")])


def stored(folder="out"):
    images = open_prepared("test", Path(folder)).images
    return [images.read(number) for number in range(len(images))]


PATHS = ["a.png", "pictures/test b.jpg"]
ENCODED = [base64.b64encode(data).decode() for data in (A, B)]
URIS = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{e}"}} for e in ENCODED]
SHAREGPT = [{"from": "human", "value": "<image>or<image>"}, {"from": "gpt", "value": "no"}]
EXPECTED = [256, *b"user\n", 258, *[260] * 2, 259, *b"or", 258, *[260] * 6, 259, 257, 10]
EXPECTED += [256, *b"assistant\nno", 257, 10]
JSON_FORMS = {
    "parts": {"messages": around(*map(image, PATHS))},
    "untyped": {"messages": around(*({"image": path} for path in PATHS))},
    "path": {"messages": around(*(PLACE | {"path": p.replace("/", "\\")} for p in PATHS))},
    "openai": {"messages": around(*URIS)},
    "places": {"messages": around(PLACE, PLACE), "images": PATHS},
    "indices": {"messages": around(*(PLACE | {"index": n} for n in (1, 0))), "images": PATHS[::-1]},
    "tags": {"messages": chat("<image>or<image>", "no"), "Images": ENCODED},
    "llava": {"id": "1", "image": PATHS, "conversations": SHAREGPT},
    "alpaca": {"instruction": "<image>or<image>", "output": "no", "images": PATHS},
    "prompt": {"prompt": [PLACE, text("or"), PLACE], "completion": "no", "images": PATHS},
}
STRUCTS = [{"bytes": A, "path": "gone.png"}, {"bytes": None, "path": PATHS[1]}]
PARQUET_FORMS = {
    "bytes": {"conversations": SHAREGPT, "images": [A, B], "video": None},
    "datasets": {"messages": around(PLACE, PLACE), "images": STRUCTS},
    "inline bytes": {"messages": around(image(A), image(B))},
    "inline datasets": {"messages": around(*map(image, STRUCTS))},
}


@pytest.mark.parametrize("form", [*JSON_FORMS, *PARQUET_FORMS, "csv"])
def test_each_form_of_a_row_gives_the_same_tokens_and_the_original_files(form):
    if form in JSON_FORMS:
        write_rows("in/rows.jsonl", [JSON_FORMS[form]])
    elif form in PARQUET_FORMS:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([PARQUET_FORMS[form]]), "in/rows.pq")
    else:
        with Path("in/rows.csv").open("w") as file:
            row = "<image>or<image>", "no", json.dumps(PATHS)
            csv.writer(file).writerows([("prompt", "completion", "images"), row])
    assert prepare("in", *FLAGS) == [EXPECTED]
    assert stored() == [A, B]


def test_tokens_are_those_of_transformers_with_the_processors_settings(capsys):
    tokenizer = make_tokenizer("model", QWEN.read_text())
    tokenizer.add_special_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"])
    tokenizer.save("model/tokenizer.json")
    size = {"shortest_edge": 256, "longest_edge": 4096}
    processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size)
    processor.save_pretrained("model")
    first, second = map(image, PATHS)
    messages = chat([text(" Is "), first, text("\nred? ")], "No.", [second], "Nor that.")
    messages[1]["reasoning_content"] = "It is noise."
    variables = {"add_vision_id": True}
    write_rows("in/rows.jsonl", [{"messages": messages, "chat_template_kwargs": variables}])
    ours = prepare("in/rows.jsonl", "--show=1", tokenizer="model")

    theirs = transformers.PreTrainedTokenizerFast.from_pretrained("model")
    grids = processor([open_image(A), open_image(B)])["image_grid_thw"]
    for ids, count in zip(ours, (2, 4), strict=True):  # the first turn's reasoning makes two
        rendered = theirs.apply_chat_template(messages[:count], tokenize=False, **variables)
        for grid in grids:
            rendered = rendered.replace("<|image_pad|>", "\0" * (grid.prod() // 4), 1)
        assert ids == theirs.encode(rendered.replace("\0", "<|image_pad|>"))
    assert stored() == [A, A, B]
    printed = capsys.readouterr().out
    assert "Picture 1: <|vision_start|><|image_pad|>*6<|vision_end|>" in printed
    assert "images   3 images, from 24 x 16 to 24 x 16 pixels: 6 to 6 tokens" in printed


@pytest.mark.parametrize("base", ["bytes", "bpe"])
def test_added_image_tokens_and_their_template_work_in_transformers_and_in_a_prompt(base):
    make_tokenizer("bpe")
    write_rows("in/rows.jsonl", [JSON_FORMS["parts"]])
    (ids,) = prepare("in/rows.jsonl", *FLAGS, tokenizer=base)
    theirs, ours = transformers.AutoTokenizer.from_pretrained("out"), open_tokenizer("out")
    settings = open_prepared("test", Path("out")).images.settings
    question = JSON_FORMS["parts"]["messages"][:1]
    expected = theirs.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    unexpanded = encode_image_prompt("<image>or<image>", [(2, 2)] * 2, ours, settings, chat=True)
    assert unexpanded.ids == expected
    prompt = encode_image_prompt("<image>or<image>", [(2, 4), (4, 6)], ours, settings, chat=True)
    assert prompt.ids == ids[: len(prompt.ids)]
    assert prompt.image_starts == open_prepared("test", Path("out")).images.starts.tolist()
    plain = encode_image_prompt("Hi", [(2, 4)], ours, settings, chat=False)
    assert ours.decode(plain.ids) == "<|vision_start|><|image_pad|><|image_pad|><|vision_end|>Hi"
    assert prepare("in/rows.jsonl", tokenizer="out", out="again") == [ids]


def test_text_that_spells_a_token_or_a_tag_stays_text_and_an_unplaced_image_comes_first():
    spelt = [text("<|image_pad|><|image"), text("_pad|>"), image("a.png")]
    rows = [{"messages": chat(spelt, "a")}, {"messages": chat("An SVG <image> tag", "<image>")}]
    write_rows("in/rows.jsonl", [*rows, {"messages": chat("?", "a"), "image": "a.png"}])
    documents = prepare("in/rows.jsonl", *FLAGS)
    assert [ids.count(IMAGE_TOKEN) for ids in documents] == [2, 0, 2]
    assert documents[2][6:11] == [258, 260, 260, 259, ord("?")]


def test_an_uncompressed_file_is_stored_compressed_without_loss():
    picture = noise(2, 2).resize((64, 32), 0)
    picture.save("in/e\u0301.bmp")  # as macOS spells it
    write_rows("in/rows.jsonl", [{"file": "é.bmp", "q": "?", "a": "!"}])
    prepare("in/rows.jsonl", "--field=q,a", "--image-field=file", *FLAGS)
    assert len(stored()[0]) < 500 and open_image(stored()[0]).tobytes() == picture.tobytes()


def asking(question, **fields):
    return {"messages": chat(question, "a"), **fields}


BAD_ROWS = {
    "has an image, in/gone.png, that does not exist": asking([image("gone.png")]),
    "has an image, in/pictures, that is not a file": asking("?", image="pictures"),
    "has an image, in/rows.jsonl, that is damaged": asking("?", image="rows.jsonl"),
    "has an image, number 2, that is damaged": asking("?", images=["a.png", ENCODED[0][:120]]),
    "has an image at a URL, https://a.invalid/b": asking("?", image="https://a.invalid/b"),
    "has an image that is not a path": asking("?", image=7),
    "has a video": asking([{"type": "video", "video": "a.mp4"}]),
    "has a video, and video is not": asking("<video>", videos=["a.mp4"]),
    "marks 2 places for an image, and has 1 in 'images'": asking("<image>" * 2, images=["a.png"]),
    "marks 1 place for an image, and has 2": asking([PLACE], images=PATHS),
    "marks 1 place for an image, and has 0": asking("<image>", images=[]),
    "marks 1 place for an image, and has no 'images'": asking("<image>\nWhat is it?"),
    "has an image in a turn to learn from": {"messages": chat("?", [image("a.png")])},
}


@pytest.mark.parametrize("message", BAD_ROWS)
def test_a_bad_image_is_named_with_its_row_and_can_be_skipped(message):
    write_rows("in/rows.jsonl", [JSON_FORMS["parts"], BAD_ROWS[message]])
    with pytest.raises(UserError, match=f"in/rows.jsonl, line 2 {message}"):
        prepare("in/rows.jsonl", *FLAGS)
    assert prepare("in/rows.jsonl", "--skip-bad", *FLAGS) == [EXPECTED]
    assert stored() == [A, B]


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        (asking("?", image="a.png"), ["--chat-template=t"], "add --add-image-tokens"),
        (asking("?", image="a.png"), ["--chat-template=t", *FLAGS], "does not write an image as"),
        (asking("?", photo="a.png"), FLAGS, "images in 'photo', .* --image-field photo"),
        (asking("?", img="a.png"), ["--image-field=pic", *FLAGS], "images in 'img'"),
        ({"text": "A cat.", "image": "a.png"}, [], "only conversations have images"),
    ],
)
def test_images_are_lost_only_on_request(row, flags, message):
    Path("t").write_text(CHATML)
    write_rows("in/rows.jsonl", [row])
    with pytest.raises(UserError, match=message):
        prepare("in/rows.jsonl", "--skip-bad", *flags)
    prepare("in/rows.jsonl", *flags, "--image-field=none")
    manifest = json.loads(Path("out/corpus.json").read_text())
    assert manifest["format"] == 2 and "images" not in str(manifest)


def test_workers_and_a_resume_change_no_byte(monkeypatch):
    def contents(folder):
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    monkeypatch.setattr(encode, "_IMAGES_BEFORE_WORKERS", 0)
    rows = [row for row in JSON_FORMS.values() if "messages" in row]
    write_rows("in/rows.jsonl", [*rows, asking("?", image="late.png")])
    flags = "in/rows.jsonl", "--shard-tokens=80", *FLAGS
    with pytest.raises(UserError, match=r"late\.png, that does not exist"):
        prepare(*flags, "--workers=2")
    kept = Path("out/00001.images").stat().st_mtime_ns
    Path("in/late.png").write_bytes(A)
    prepare(*flags, "--workers=1")
    prepare(*flags, "--workers=1", out="alone")
    assert contents("out") == contents("alone") and stored()[-3:] == [A, B, A]
    assert Path("out/00001.images").stat().st_mtime_ns == kept
