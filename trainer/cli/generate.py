"""`meshmoe generate`: continues a prompt with a checkpoint's model, in one process and in fp32."""

from collections.abc import Sequence

from meshmoe.trainer.arguments import Parser, at_least, path_string
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.errors import UserError


def main(argv: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser(prog="meshmoe generate", description="Continue a prompt, in one process.")
    add = parser.add_argument
    add(
        "path",
        type=path_string,
        metavar="PATH",
        help="a checkpoint, or a run's folder for its newest",
    )
    add("--prompt", required=True, metavar="TEXT", help="or token ids, where there is no tokenizer")
    add("--max-new-tokens", type=at_least(1), default=64, metavar="N", help="default: 64")
    add(
        "--temperature", type=at_least(0.0), default=0.7, metavar="T", help="0: the likeliest token"
    )
    add("--seed", type=at_least(0), default=0, metavar="N")
    add("--device", choices=["auto", "cpu"], default="auto", help="auto: a GPU, if there is one")
    trust = "import this custom class, given as module.Class, if the checkpoint needs it"
    add("--trust", action="append", default=[], metavar="CLASS", help=trust)
    args = parser.parse_args(list(argv))
    if any("\ud800" <= letter <= "\udfff" for letter in args.prompt):
        raise UserError("--prompt is not valid UTF-8.")

    # Imported late, so that --help and mistakes in the arguments do not wait for torch.
    import torch

    from meshmoe.trainer.checkpoint.format import MODEL
    from meshmoe.trainer.data.tokenizer import Tokenizer
    from meshmoe.trainer.display import human_bytes, printable
    from meshmoe.trainer.engine.generate import generate
    from meshmoe.trainer.engine.memory import rank_memory
    from meshmoe.trainer.pretrained.saved import (
        load_saved_model,
        model_config,
        saved_tokenizer_files,
        stop_tokens,
    )

    checkpoint = history.newest_verified(args.path)
    files, config = saved_tokenizer_files(checkpoint), model_config(checkpoint)
    tokenizer = Tokenizer(files, str(checkpoint.folder)) if files else None
    vocabulary = config.vocab_size or 0
    if tokenizer:
        vocabulary = min(vocabulary, tokenizer.size)  # the model's other rows are padding
        prompt = tokenizer.encode_prompt(args.prompt)
    else:
        prompt = _parse_ids(args.prompt)
    if not prompt or max(prompt) >= vocabulary:
        raise UserError(f"--prompt needs at least one token, and only ids below {vocabulary}.")
    device = torch.device("cuda" if args.device == "auto" and torch.cuda.is_available() else "cpu")
    size = sum(one.bytes for name, one in checkpoint.tensors.items() if name.startswith(MODEL))
    if size > (memory := rank_memory(device.type, 1)):
        raise UserError(
            f"The model is {human_bytes(size)} in fp32, and the {device.type} has "
            f"{human_bytes(memory)}. Run `meshmoe checkpoint export`, and serve that."
        )
    tokens = generate(
        load_saved_model(checkpoint, device, args.trust, "with --trust CLASS"),
        prompt,
        count=args.max_new_tokens,
        window=max(
            checkpoint.state.config["train"]["seq_length"], config.max_position_embeddings or 0
        ),
        vocabulary=vocabulary,
        temperature=args.temperature,
        seed=args.seed,
        ends=stop_tokens(checkpoint),
    )
    if tokenizer:
        print(printable(tokenizer.decode(prompt + tokens)))
    else:
        print(*prompt, *tokens)
    return 0


def _parse_ids(text: str) -> list[int]:
    if not all(word.isdecimal() for word in text.split()):
        raise UserError("This run had no tokenizer, so --prompt takes token ids, as in '5 17 3'.")
    return [int(word) for word in text.split()]
