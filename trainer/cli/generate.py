"""`meshmoe generate`: continues a prompt in one process, and prints the text as it comes."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from meshmoe.models.config.fields import DTYPE_NAMES
from meshmoe.trainer.arguments import Parser, at_least, path_or_url, path_string
from meshmoe.trainer.display import human_bytes, printable
from meshmoe.trainer.errors import UserError

if TYPE_CHECKING:
    from meshmoe.trainer.data.tokenizer import Tokenizer

_TOKENS, _CHAT_TOKENS = 64, 512


def main(argv: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser(prog="meshmoe generate", description="Continue a prompt, in one process.")
    add = parser.add_argument
    add(
        "path",
        type=path_or_url,
        metavar="PATH",
        help="a checkpoint, a run's folder for its newest, or a Hugging Face name or folder",
    )
    add("--prompt", required=True, metavar="TEXT", help="or token ids, where there is no tokenizer")
    add("--chat", action="store_true", help="answer the prompt, through the chat template")
    add(
        "--image",
        type=path_string,
        action="append",
        default=[],
        metavar="FILE",
        help="an image, which goes where the prompt says <image>, or else before it. Repeatable.",
    )
    limits = f"default: {_TOKENS}, or {_CHAT_TOKENS} with --chat"
    add("--max-new-tokens", type=at_least(1), metavar="N", help=limits)
    add(
        "--temperature", type=at_least(0.0), default=0.7, metavar="T", help="0: the likeliest token"
    )
    add("--seed", type=at_least(0), default=0, metavar="N")
    add("--device", choices=["auto", "cpu"], default="auto", help="auto: a GPU, if there is one")
    add("--precision", choices=DTYPE_NAMES, help="default: the run's, or a hub model's own")
    add("--source", type=path_or_url, metavar="MODEL", help="where a LoRA run's base is now")
    trust = "import this custom class, given as module.Class, if the checkpoint needs it"
    add("--trust", action="append", default=[], metavar="CLASS", help=trust)
    args = parser.parse_args(list(argv))
    if any("\ud800" <= letter <= "\udfff" for letter in args.prompt):
        raise UserError("--prompt is not valid UTF-8.")

    # Imported late, so that --help and mistakes in the arguments do not wait for torch.
    import torch

    from meshmoe.models.build import meta_model
    from meshmoe.trainer.data.tokenizer import Tokenizer
    from meshmoe.trainer.engine.generate import generate
    from meshmoe.trainer.engine.memory import rank_memory
    from meshmoe.trainer.pretrained.image_prompt import encode_with_images, shortened
    from meshmoe.trainer.pretrained.stored import open_model

    try:
        stored = open_model(args.path, args.source)
    except UserError as error:
        raise UserError(str(error).replace("model.path:", "PATH:", 1)) from None
    config = stored.config.without_mtp()
    stored = replace(stored, config=config if args.image else config.without_vision())
    tokenizer = Tokenizer(stored.tokenizer_files, stored.name) if stored.tokenizer_files else None
    vocabulary = stored.config.vocab_size or 0
    if tokenizer:
        vocabulary = min(vocabulary, tokenizer.size)  # the model's other rows are padding
    if args.image:
        prompt, images = encode_with_images(
            args.prompt, args.image, stored, tokenizer, chat=args.chat
        )
    else:
        prompt, images = _encode(args.prompt, tokenizer, stored.name, chat=args.chat), []
    if not prompt or max(prompt) >= vocabulary:
        raise UserError(f"--prompt needs at least one token, and only ids below {vocabulary}.")

    device = torch.device("cuda" if args.device == "auto" and torch.cuda.is_available() else "cpu")
    dtype = getattr(torch, DTYPE_NAMES[args.precision]) if args.precision else stored.dtype
    size = meta_model(stored.config.without_custom_code()).count_parameters()[0] * dtype.itemsize
    if size > (memory := rank_memory(device.type, 1)):
        raise UserError(
            f"The model is {human_bytes(size)} in {str(dtype).removeprefix('torch.')}, and the "
            f"{device.type} has {human_bytes(memory)}. Run `meshmoe checkpoint export`, and serve "
            "that."
        )
    tokens = generate(
        stored.load(device, dtype, args.trust, "with --trust CLASS"),
        prompt,
        count=args.max_new_tokens or (_CHAT_TOKENS if args.chat else _TOKENS),
        window=stored.context_length,
        vocabulary=vocabulary,
        temperature=args.temperature,
        seed=args.seed,
        ends=stored.stop_tokens,
        images=images,
    )
    shown = itertools.chain([] if args.chat else shortened(prompt, images), tokens)
    words = (f" {token}" if index else str(token) for index, token in enumerate(shown))
    for text in tokenizer.decode_stream(shown) if tokenizer else words:
        print(printable(text), end="", flush=True)
    print()
    return 0


def _encode(text: str, tokenizer: "Tokenizer | None", name: str, *, chat: bool) -> list[int]:
    if not chat:
        return tokenizer.encode_prompt(text) if tokenizer else _parse_ids(text)
    from meshmoe.trainer.data.prepare.chat import encode_question

    if tokenizer is None or (ids := encode_question(text, tokenizer)) is None:
        raise UserError(f"--chat needs a chat template, and {name} has none.")
    return ids


def _parse_ids(text: str) -> list[int]:
    if not all(word.isdecimal() for word in text.split()):
        raise UserError("This model has no tokenizer, so --prompt takes token ids, as in '5 17 3'.")
    return [int(word) for word in text.split()]
